// The values that a format's codes can take, for weights and for W8A8's inputs alike.
#pragma once

#include <cfloat>
#include <cmath>

#include "formats/code_layout.h"

namespace linfuse {

LINFUSE_SHARED float nearest_code(Format format, float steps, float zero = 0.0F) {
  return info_of(format).nearest_code(steps, zero);
}

/// The bound keeps code - zero exact in bf16.
LINFUSE_SHARED bool is_zero_point(Format format, float zero) {
  return std::fabs(zero) <= static_cast<float>(code_bias(format)) && zero == std::trunc(zero);
}

/// The scale of a symmetric grid that reaches `magnitude`. It has a floor, so that zeros and
/// subnormals divide by something.
LINFUSE_SHARED float symmetric_scale(Format format, float magnitude) {
  const float scale = magnitude / info_of(format).grid_steps;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

}  // namespace linfuse
