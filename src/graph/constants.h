// A program's constants on its device, with the weights among them packed.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "graph/program_state.h"
#include "linfuse/executor.h"

namespace linfuse::graph {

/// Every element of a small tensor on any device, in row-major order.
std::vector<float> host_values(const TensorView& tensor, Stream stream);

class Constants {
 public:
  Constants(const Program::State& program, const ExecutorOptions& options);

  /// Those that some step reads as plain tensors.
  [[nodiscard]] const std::map<Value, TensorView>& tensors() const { return tensors_; }
  /// One weight for all the branches of a quantised layer; for a dense one, null.
  [[nodiscard]] const Weight* quantized(const Call& call) const;
  /// A dense layer's weight if it is a bound constant, or null.
  [[nodiscard]] const Weight* dense(const Branch& branch) const;
  /// An fp32 0 with no axes.
  [[nodiscard]] const TensorView& zero() const { return zero_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  /// Of each branch: the weight, whether it is transposed, its scale and its zero point.
  using Key = std::vector<std::array<Value, 4>>;

  static Key key_of(std::span<const Branch> branches);
  [[nodiscard]] const Weight* find(std::span<const Branch> branches) const;
  /// Returns the call's operands that are still read as plain tensors.
  std::vector<Value> pack_weights(const Call& call);
  void pack_once(std::span<const Branch> branches);
  [[nodiscard]] Weight pack_codes(std::span<const Branch> branches,
                                  const PackOptions& options) const;
  TensorView on_device(const TensorView& tensor);

  const Program::State& program_;
  const ExecutorOptions& options_;
  std::map<Value, TensorView> tensors_;
  std::map<Key, Weight> weights_;
  std::vector<Buffer> buffers_;
  TensorView zero_;
  std::size_t bytes_ = 0;
};

}  // namespace linfuse::graph
