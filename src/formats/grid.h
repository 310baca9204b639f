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

/// The power of two at or below `scale`. With a larger one than 2^125, a code could overflow.
LINFUSE_SHARED float round_down_to_e8m0(float scale) {
  return fminf(float_of(bits_of(scale) & 0x7F800000U), 0x1p125F);
}

/// The e4m3 scale that stands for `scale` in a row whose scales are divided by `divisor`.
LINFUSE_SHARED float round_to_e4m3_scale(float scale, float divisor) {
  return fmaxf(round_to_fp8(scale * divisor, DType::kFloat8E4M3), 0x1p-9F);
}

/// The global divisor that gives the largest of a matrix's scales the largest e4m3 value.
inline float global_divisor_for(float largest_scale) {
  return std::fmin(kLargestE4M3 / largest_scale, 0x1p110F);
}

/// The finest grid that covers `low` <= 0 <= `high`, holds 0 exactly, and has a scale of `dtype`.
LINFUSE_SHARED Grid fit_grid(float low, float high, Format format, bool zero_point, DType dtype) {
  if (!zero_point) {
    const float scale = symmetric_scale(format, high > -low ? high : -low);
    const bool in_powers = info_of(format).scales == ScaleType::kE8M0;
    return {in_powers ? round_down_to_e8m0(scale) : round_up_to(dtype, scale)};
  }
  const auto step = static_cast<float>((double{high} - low) / (2 * code_bias(format) - 1));
  const float scale = round_up_to(dtype, step < FLT_MIN ? FLT_MIN : step);
  return {scale, round_small(static_cast<float>(-code_bias(format)) - low / scale)};
}

}  // namespace linfuse
