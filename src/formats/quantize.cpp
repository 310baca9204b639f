#include "formats/quantize.h"

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "formats/codes.h"

namespace linfuse {
namespace {

/// Rounding down would leave the largest value off the grid.
float round_up_to(DType dtype, float scale) {
  if (dtype == DType::kFloat32) return scale;
  std::uint16_t bits =
      dtype == DType::kFloat16 ? float_to_float16(scale) : float_to_bfloat16(scale);
  const auto value = [&] {
    return dtype == DType::kFloat16 ? float16_to_float(bits) : bfloat16_to_float(bits);
  };
  if (value() < scale) ++bits;
  return value();
}

}  // namespace

Grid fit_grid(std::span<const float> values, Format format, bool zero_point, DType dtype) {
  float low = 0.0F;
  float high = 0.0F;
  for (const float value : values) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  if (!zero_point) return {round_up_to(dtype, symmetric_scale(format, std::max(high, -low)))};
  const double step = (double{high} - low) / (2 * code_bias(format) - 1);
  const float scale = round_up_to(dtype, std::max(static_cast<float>(step), FLT_MIN));
  return {scale, round_small(static_cast<float>(-code_bias(format)) - low / scale)};
}

void round_to_codes(std::span<float> values, Format format, Grid grid) {
  with_format(format, [&](auto known) {
    for (float& value : values) value = nearest_code(known, value / grid.scale, grid.zero);
  });
}

}  // namespace linfuse
