// c = act(scale_a · scale_b · (a × b) + bias), with NumPy's broadcasting
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "linfuse/linear.h"
#include "linfuse/tensor.h"

namespace linfuse {

struct MatmulArgs {
  /// [..., M, K] and [..., K, N], or vectors, with any strides. Both are fp32, fp16, bf16 or int8,
  /// or each is either kind of fp8.
  TensorView a;
  TensorView b;
  /// In the shape that `matmul_shape` gives, of a floating or fp8 type; or int32 or int64 for int8
  /// inputs without scales, which is exact if it fits, and otherwise keeps the low bits.
  TensorView out;
  std::optional<TensorView> bias;  ///< [N], floating; or int32 for int8 inputs
  Activation activation = Activation::kNone;
  std::optional<TensorView> scale_a;  ///< fp32: one element, or [..., M, 1]
  std::optional<TensorView> scale_b;  ///< fp32: one element, or [..., 1, N]
  bool fast_accum = false;            ///< lets fp8 sums stay in the tensor cores' narrower type
  bool allow_tf32 = false;
  std::string_view kernel;  ///< forces a kernel by name
};

LINFUSE_API std::vector<std::int64_t> matmul_shape(const TensorView& a, const TensorView& b);

LINFUSE_API std::size_t scratch_bytes(const MatmulArgs& args);
/// The most that this call needs on any leading part of a's M rows, as in linear.h.
LINFUSE_API std::size_t max_scratch_bytes(const MatmulArgs& args);

/// Neither synchronises nor allocates on the device.
LINFUSE_API void matmul(const MatmulArgs& args, Scratch scratch, Stream stream = nullptr);

LINFUSE_API Explanation explain(const MatmulArgs& args);

}  // namespace linfuse
