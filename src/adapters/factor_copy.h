// Bringing one of the caller's factors into a pool's layout and type, on the pool's device.
#pragma once

#include <cmath>
#include <cstdint>

#include "adapters/pool_table.h"
#include "core/strided.h"

namespace linfuse {

/// It goes in groups of kFactorPadding neighbours of the pool's layout.
struct FactorCopy {
  Matrix source;  ///< [rank, length]
  void* destination = nullptr;
  int rank = 0;
  std::int64_t length = 0;
  BLayout layout{};  ///< A's is the same as B's on the CPU

  static FactorCopy of_a(const TensorView& a) {
    const std::int64_t stride = a_stride(a.sizes[1]);
    return {Matrix(a, 0), nullptr, static_cast<int>(a.sizes[0]), a.sizes[1],
            BLayout{1, stride, a.sizes[0] * stride}};
  }

  static FactorCopy of_b(const TensorView& b, DeviceType device) {
    const auto rank = static_cast<int>(b.sizes[1]);
    return {Matrix(transposed(b), 0), nullptr, rank, b.sizes[0],
            b_layout(device, b.sizes[0], rank)};
  }

  [[nodiscard]] LINFUSE_SHARED std::int64_t groups() const {
    return layout.elements / kFactorPadding;
  }

  /// Given `finite`, a value that is not finite in `dtype` becomes 0, and clears it.
  LINFUSE_SHARED void write_group(std::int64_t group, DType dtype, bool* finite = nullptr) const {
    const std::int64_t index = group * kFactorPadding;
    const std::int64_t plane = index / layout.rank_stride;
    const std::int64_t in_plane = index - plane * layout.rank_stride;
    const bool along_ranks = layout.plane_ranks > 1;
    struct alignas(16) {
      std::uint16_t bits[kFactorPadding];
    } narrow{};
    for (int i = 0; i < kFactorPadding; ++i) {
      const std::int64_t r = along_ranks ? plane * kFactorPadding + i : plane;
      const std::int64_t place = along_ranks ? in_plane / kFactorPadding : in_plane + i;
      float value = r < rank && place < length ? source.real(r, place) : 0.0F;
      if (finite != nullptr && !(std::fabs(value) < overflow_of(dtype))) {
        value = 0.0F;
        *finite = false;
      }
      if (dtype == DType::kFloat32) static_cast<float*>(destination)[index + i] = value;
      narrow.bits[i] =
          dtype == DType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
    }
    if (dtype != DType::kFloat32) static_cast<decltype(narrow)*>(destination)[group] = narrow;
  }

 private:
  /// The least magnitude that rounds to infinity.
  LINFUSE_SHARED static float overflow_of(DType dtype) {
    if (dtype == DType::kFloat32) return INFINITY;
    return dtype == DType::kFloat16 ? 0x1.FFEp15F : 0x1.FFp127F;
  }
};

}  // namespace linfuse
