// A call of `moe` on a device. Each expert's projection is a Case's layer, so the layer's reference
// serves.
#pragma once

#include <deque>
#include <optional>
#include <ostream>
#include <string>

#include "support/guarded.h"
#include "support/reference.h"

namespace linfuse::test {

enum class Routes : std::uint8_t {
  kUniform,
  kCrowded,  ///< nearly all to the last expert, often twice for one token
  kSomeNegative,
  kAllNegative,
  kSomeBad,  ///< past the experts
};

struct MoeCase {
  /// Its tokens, K, types and adapter ids are the call's.
  Case up;
  /// Only its format, bias, adapters and columns count. It has as many adapters as `up`, or none.
  Case down;
  int experts = 4;
  int choices = 2;
  Routes routes = Routes::kUniform;
  bool shares_factors = false;  ///< up's A and down's B
  bool sets = false;            ///< whether pools are reserved, and filled by `set`
};

std::ostream& operator<<(std::ostream& stream, const MoeCase& c);

class PlacedExperts {
 public:
  PlacedExperts(Backend& backend, const MoeCase& c);

  /// Nothing if `kernel` cannot run the call.
  [[nodiscard]] std::optional<Plan> plan(std::string_view kernel) const;
  /// Other expert ids, weights and adapter ids, in the same memory.
  void reroute(Routes routes, std::uint64_t seed);
  /// Empty if `launch`, which runs a plan of `kernel`, gives the right output.
  [[nodiscard]] std::string faults(std::string_view kernel, const std::function<void()>& launch);
  GuardedMatrix& out() { return out_; }

 private:
  struct Projection {
    Case c;
    std::vector<LayerData> experts;
    ExpertLayer placed;
    std::optional<Weight> weight;
    std::optional<AdapterPool> pool;
  };

  void draw(Projection& layer, bool shares_a, bool shares_b) const;
  void place(Projection& layer, bool shares_a, bool shares_b);
  void place_pool(Projection& layer, bool shares_a, bool shares_b);
  GuardedMatrix& add_input(const Matrix& values, DType dtype, Layout layout);
  TensorView add_experts(const Matrix& stacked, std::int64_t experts, DType dtype, Layout layout);
  /// A row for each pair, as `kernel` gives it through a down projection that changes nothing.
  Matrix hidden_states(std::string_view kernel);
  /// Of each pair's row of `inputs` under its own expert.
  [[nodiscard]] Expected expected_of(const Projection& layer, const Matrix& inputs) const;
  [[nodiscard]] Expected weighted_sum(const Expected& outputs) const;
  [[nodiscard]] bool is_routed(std::int64_t pair) const;

  Backend* backend_;
  MoeCase case_;
  Projection up_;
  Projection down_;
  std::deque<GuardedMatrix> inputs_;
  GuardedMatrix out_;
  GuardedMatrix placed_experts_;
  GuardedMatrix placed_weights_;
  GuardedMatrix placed_ids_;
  std::vector<std::int64_t> expert_ids_;
  Matrix expert_weights_;
  std::vector<std::int64_t> adapter_ids_;
  MoeArgs args_;
};

}  // namespace linfuse::test
