// The two 8-bit floating-point types. e4m3 has no infinities, and one NaN of each sign.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace linfuse {

LINFUSE_SHARED float fp8_to_float(std::uint8_t bits, DType dtype) {
  if (dtype == DType::kFloat8E5M2) return float16_to_float(static_cast<std::uint16_t>(bits << 8U));
  const unsigned sign = (bits & 0x80U) << 8U;
  const unsigned magnitude = bits & 0x7FU;
  // As an fp16 with the same exponent field, whose bias is larger by 8.
  const unsigned half = magnitude == 0x7FU ? 0x7E00U : magnitude << 7U;
  return 256.0F * float16_to_float(static_cast<std::uint16_t>(sign | half));
}

/// Rounds to nearest even. What is too large becomes the largest finite value, as in cuBLASLt.
LINFUSE_SHARED std::uint8_t float_to_fp8(float value, DType dtype) {
  const bool e4m3 = dtype == DType::kFloat8E4M3;
  const int mantissa_bits = e4m3 ? 3 : 2;
  const int least_exponent = e4m3 ? -6 : -14;
  if (std::isnan(value)) return 0x7F;
  const float magnitude = fminf(fabsf(value), e4m3 ? 448.0F : 57344.0F);
  const int exponent = ilogbf(fmaxf(magnitude, ldexpf(1.0F, least_exponent)));
  // The leading one of a normal value, and any carry, step the exponent field.
  const auto steps = static_cast<int>(rintf(ldexpf(magnitude, mantissa_bits - exponent)));
  return static_cast<std::uint8_t>((std::signbit(value) ? 0x80 : 0) +
                                   ((exponent - least_exponent) << mantissa_bits) + steps);
}

}  // namespace linfuse
