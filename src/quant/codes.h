// The values that a format's codes can take, for weights and for W8A8's inputs alike.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/code_layout.h"

namespace linfuse {

/// Rounds to nearest even without the library call that baseline x86-64 would make.
LINFUSE_SHARED float round_small(float value) {
  constexpr float kUnitSpacing = 0x1.8p23F;
  return (value + kUnitSpacing) - kUnitSpacing;
}

/// The code nearest to `steps` + `zero`, which is a whole number. A NaN stays one.
LINFUSE_SHARED float nearest_code(Format format, float steps, float zero = 0.0F) {
  if (format == Format::kFp8) return round_to_fp8(steps, DType::kFloat8E4M3);
  const auto lowest = static_cast<float>(-code_bias(format));
  const float highest = -lowest - 1.0F;
  const float code = round_small(steps) + zero;
  return code < lowest ? lowest : code > highest ? highest : code;
}

/// The bound keeps code - zero exact in bf16.
inline bool is_zero_point(Format format, float zero) {
  return std::fabs(zero) <= static_cast<float>(code_bias(format)) && zero == std::trunc(zero);
}

/// The scale of a symmetric grid that reaches `magnitude`. It has a floor, so that zeros and
/// subnormals divide by something.
LINFUSE_SHARED float symmetric_scale(Format format, float magnitude) {
  // Int4 has too few codes to leave -8 unused.
  const float steps = format == Format::kFp8    ? kLargestE4M3
                      : format == Format::kInt4 ? 7.5F
                                                : 127.0F;
  const float scale = magnitude / steps;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

}  // namespace linfuse
