// One validated matmul.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/kernel.h"
#include "core/strided.h"
#include "linfuse/matmul.h"

namespace linfuse {

inline constexpr Check kCheckMatmul{"matmul"};

/// All tensors have the same batch axes, as few as their strides allow, and then two more.
struct MatmulProblem {
  Device device;
  TensorView a;    ///< [..., M, K]
  TensorView b;    ///< [..., N, K]: the caller's, transposed
  TensorView out;  ///< [..., M, N]
  /// Broadcast to `out`; null data if absent.
  TensorView bias;
  TensorView scale_a;
  TensorView scale_b;
  Activation activation = Activation::kNone;
  bool fast_accum = false;
  bool allow_tf32 = false;

  [[nodiscard]] bool empty() const { return out.elements() == 0; }
  [[nodiscard]] std::int64_t m() const { return row_count(out); }
  [[nodiscard]] std::int64_t n() const { return column_count(out); }
  [[nodiscard]] std::int64_t k() const { return column_count(a); }
  [[nodiscard]] bool scaled() const { return scale_a.data != nullptr || scale_b.data != nullptr; }
  [[nodiscard]] DType sum_dtype() const {
    return a.dtype == DType::kInt8 ? DType::kInt32 : DType::kFloat32;
  }
};

using MatmulKernel = KernelOf<MatmulProblem>;

}  // namespace linfuse
