// The values that a format's codes can take, for weights and for W8A8's inputs alike.
#pragma once

#include <cfloat>
#include <cmath>

#include "formats/code_layout.h"

namespace linfuse {

/// Rounds to nearest even without the library call that baseline x86-64 would make.
LINFUSE_SHARED float round_small(float value) {
  constexpr float kUnitSpacing = 0x1.8p23F;
  return (value + kUnitSpacing) - kUnitSpacing;
}

/// The code nearest to `steps` + `zero`, which is a whole number. A NaN stays one.
LINFUSE_SHARED float nearest_code(Format format, float steps, float zero = 0.0F) {
  const FormatInfo info = info_of(format);
  switch (info.encoding) {
    case Encoding::kNone: break;
    case Encoding::kInteger: {
      const auto [lowest, highest] = info.codes();
      const float code = round_small(steps) + zero;
      return code < lowest ? lowest : code > highest ? highest : code;
    }
    case Encoding::kE4M3: return round_to_fp8(steps, DType::kFloat8E4M3);
  }
  return steps;
}

/// The bound keeps code - zero exact in bf16.
inline bool is_zero_point(Format format, float zero) {
  return std::fabs(zero) <= static_cast<float>(code_bias(format)) && zero == std::trunc(zero);
}

/// The scale of a symmetric grid that reaches `magnitude`. It has a floor, so that zeros and
/// subnormals divide by something.
LINFUSE_SHARED float symmetric_scale(Format format, float magnitude) {
  const float scale = magnitude / info_of(format).grid_steps;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

}  // namespace linfuse
