// Choosing the scale and zero point of one row, or of one group of a row.
#pragma once

#include <cfloat>
#include <cstdint>

#include "formats/codes.h"

namespace linfuse {

/// The values are (codes - zero) * scale.
struct Grid {
  float scale = 1.0F;
  float zero = 0.0F;
};

/// Rounding down would leave the largest value off the grid.
LINFUSE_SHARED float round_up_to(DType dtype, float scale) {
  if (dtype == DType::kFloat32) return scale;
  std::uint16_t bits = 0;
  store_float(&bits, dtype, 0, scale);
  if (load_float(&bits, dtype, 0) < scale) ++bits;
  return load_float(&bits, dtype, 0);
}

/// The finest grid that covers `low` <= 0 <= `high`, holds 0 exactly, and has a scale of `dtype`.
LINFUSE_SHARED Grid fit_grid(float low, float high, Format format, bool zero_point, DType dtype) {
  if (!zero_point) return {round_up_to(dtype, symmetric_scale(format, high > -low ? high : -low))};
  const auto step = static_cast<float>((double{high} - low) / (2 * code_bias(format) - 1));
  const float scale = round_up_to(dtype, step < FLT_MIN ? FLT_MIN : step);
  return {scale, round_small(static_cast<float>(-code_bias(format)) - low / scale)};
}

}  // namespace linfuse
