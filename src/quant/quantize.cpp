#include "quant/quantize.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>

#include "core/int8_layout.h"

namespace linfuse {
namespace {

/// Rounds to nearest even without the library call that baseline x86-64 would make.
float round_small(float value) {
  constexpr float kUnitSpacing = 0x1.8p23F;
  return (value + kUnitSpacing) - kUnitSpacing;
}

}  // namespace

RowScale fit_int8(std::span<const float> values, bool zero_point) {
  float low = 0.0F;
  float high = 0.0F;
  for (const float value : values) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  const double step = zero_point ? (double{high} - low) / 255 : std::max(high, -low) / 127.0;
  // A floor, so that a row of zeros or subnormals divides by something.
  const float scale = std::max(static_cast<float>(step), std::numeric_limits<float>::min());
  return {.scale = scale, .zero = zero_point ? round_small(-128.0F - low / scale) : 0.0F};
}

void encode_int8(std::span<const float> values, RowScale grid, std::byte* packed_row) {
  const std::int64_t count = std::ssize(values);
  for (std::int64_t k = 0; k < count; ++k) {
    const float code = round_small(values[k] / grid.scale) + grid.zero;
    packed_row[int8_position(k)] =
        static_cast<std::byte>(static_cast<int>(std::clamp(code, -128.0F, 127.0F)) + kInt8Bias);
  }
  for (std::int64_t k = count; k < int8_row_bytes(count); ++k) {
    packed_row[int8_position(k)] = std::byte{kInt8Bias};
  }
}

}  // namespace linfuse
