// Choosing int8 codes for one row.
#pragma once

#include <cmath>
#include <cstddef>
#include <span>

#include "linfuse/tensor.h"

namespace linfuse {

/// The row is (codes - zero) * scale.
struct RowScale {
  float scale = 1.0F;
  float zero = 0.0F;
};

/// The finest grid that covers the finite `values` and holds 0 exactly.
RowScale fit_int8(std::span<const float> values, bool zero_point);

/// Rounds `values` to the grid and writes them as a packed row, padding included.
void encode_int8(std::span<const float> values, RowScale grid, std::byte* packed_row);

/// The bound keeps code - zero exact in bf16.
inline bool is_zero_point(float zero) {
  return std::fabs(zero) <= 128.0F && zero == std::trunc(zero);
}

}  // namespace linfuse
