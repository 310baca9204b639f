// A case's data on a device, ready to be called.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "core/problem.h"
#include "support/guarded.h"
#include "support/reference.h"

namespace linfuse::test {

class PlacedLayer {
 public:
  PlacedLayer(Backend& backend, const Case& c, const LayerData& data);

  /// Nothing if `kernel` cannot run the call. An empty name leaves the choice to the planner.
  [[nodiscard]] std::optional<Plan> plan(std::string_view kernel) const;
  [[nodiscard]] Explanation explain(std::string_view kernel) const;
  /// For tests that plan for another device than the one at hand.
  [[nodiscard]] Problem problem() const;
  /// Empty if `image`, downloaded from `out()`, is right; otherwise, what is wrong with it.
  [[nodiscard]] std::string faults(const GuardedMatrix::Image& image,
                                   const Expected& expected) const;

  /// Undoes what a call wrote.
  void restore();
  void load(int slot, const AdapterSlices& adapter);
  void set_ids(const std::vector<std::int64_t>& ids);
  /// For tests that point the call at other memory. `add_lora` takes its arguments from here too.
  LinearArgs& args() { return args_; }
  GuardedMatrix& out() { return out_; }

 private:
  GuardedMatrix& add_input(DType dtype, std::int64_t rows, std::int64_t columns, Layout layout);
  TensorView place(const Matrix& values, DType dtype, Layout layout);
  void place_norm(const NormInputs& norm);
  void place_dense(const LayerData& data);
  void place_codes(const LayerData& data);
  void place_adapters(const LayerData& data);
  [[nodiscard]] Allocator allocator() const;
  template <class Visit>
  auto with_args(std::string_view kernel, const Visit& visit) const;

  Backend* backend_;
  Case case_;
  GuardedMatrix out_;
  std::deque<GuardedMatrix> inputs_;
  GuardedMatrix* placed_ids_ = nullptr;
  GuardedMatrix* sum_ = nullptr;
  Matrix expected_sum_;
  std::vector<std::int64_t> ids_;
  std::optional<Weight> weight_;
  std::optional<AdapterPool> pool_;
  LinearArgs args_;
};

}  // namespace linfuse::test
