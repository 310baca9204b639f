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

  /// A factor for each expert, or only one. Both steps are then 0.
  int count = 0;
  std::int64_t source_step = 0;       ///< in elements
  std::int64_t destination_step = 0;  ///< in bytes

  static FactorCopy of_a(const TensorView& a, void* destination = nullptr, std::size_t step = 0) {
    const std::int64_t stride = a_stride(column_count(a));
    return of(a, {1, stride, row_count(a) * stride}, destination, step);
  }

  static FactorCopy of_b(const TensorView& b, DeviceType device, void* destination = nullptr,
                         std::size_t step = 0) {
    const BLayout layout = b_layout(device, row_count(b), static_cast<int>(column_count(b)));
    return of(transposed(b), layout, destination, step);
  }

  /// Of one expert.
  [[nodiscard]] LINFUSE_SHARED std::int64_t groups() const {
    return layout.elements / kFactorPadding;
  }

  /// Given `finite`, a value that is not finite in `dtype` becomes 0, and clears it.
  LINFUSE_SHARED void write_group(std::int64_t group, DType dtype, bool* finite = nullptr,
                                  int expert = 0) const {
    const Matrix from = source.moved_by(expert * source_step);
    void* to = static_cast<std::byte*>(destination) + expert * destination_step;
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
      float value = r < rank && place < length ? from.real(r, place) : 0.0F;
      if (finite != nullptr && !(std::fabs(value) < overflow_of(dtype))) {
        value = 0.0F;
        *finite = false;
      }
      if (dtype == DType::kFloat32) static_cast<float*>(to)[index + i] = value;
      narrow.bits[i] =
          dtype == DType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
    }
    if (dtype != DType::kFloat32) static_cast<decltype(narrow)*>(to)[group] = narrow;
  }

 private:
  static FactorCopy of(const TensorView& factor, BLayout layout, void* destination,
                       std::size_t step) {
    const auto count = static_cast<int>(batch_count(factor));
    return {Matrix(factor, 0),
            destination,
            static_cast<int>(row_count(factor)),
            column_count(factor),
            layout,
            count,
            count > 1 ? factor.strides[0] : 0,
            static_cast<std::int64_t>(step)};
  }

  /// The least magnitude that rounds to infinity.
  LINFUSE_SHARED static float overflow_of(DType dtype) {
    if (dtype == DType::kFloat32) return INFINITY;
    return dtype == DType::kFloat16 ? 0x1.FFEp15F : 0x1.FFp127F;
  }
};

}  // namespace linfuse
