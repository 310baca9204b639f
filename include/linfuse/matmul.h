// c = act(scale_a · scale_b · (a × b) + bias), with NumPy's broadcasting
#pragma once

#include <optional>
#include <string_view>

#include "linfuse/linear.h"
#include "linfuse/tensor.h"

namespace linfuse {

struct MatmulArgs {
  /// [..., M, K] and [..., K, N], with any strides. Both are fp32, fp16, bf16 or int8, or each is
  /// either kind of fp8.
  TensorView a;
  TensorView b;
  /// [..., M, N], of a floating type; or int32 for int8 inputs without scales, which is exact.
  TensorView out;
  std::optional<TensorView> bias;  ///< [N]
  Activation activation = Activation::kNone;
  std::optional<TensorView> scale_a;  ///< fp32: one element, or [M, 1]
  std::optional<TensorView> scale_b;  ///< fp32: one element, or [1, N]
  bool fast_accum = false;            ///< lets fp8 sums stay in the tensor cores' narrower type
  bool allow_tf32 = false;
  std::string_view kernel;  ///< forces a kernel by name
};

/// Neither synchronises nor allocates. `explain` says how much scratch it takes.
void matmul(const MatmulArgs& args, Scratch scratch, Stream stream = nullptr);

Explanation explain(const MatmulArgs& args);

}  // namespace linfuse
