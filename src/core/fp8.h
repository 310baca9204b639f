// The two 8-bit floating-point types. e4m3 has no infinities, and one NaN of each sign.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace linfuse {

inline constexpr float kLargestE4M3 = 448.0F;

LINFUSE_SHARED float fp8_to_float(std::uint8_t bits, DType dtype) {
  if (dtype == DType::kFloat8E5M2) return float16_to_float(static_cast<std::uint16_t>(bits << 8U));
  const unsigned sign = (bits & 0x80U) << 8U;
  const unsigned magnitude = bits & 0x7FU;
  // As an fp16 with the same exponent field, whose bias is larger by 8.
  const unsigned half = magnitude == 0x7FU ? 0x7E00U : magnitude << 7U;
  return 256.0F * float16_to_float(static_cast<std::uint16_t>(sign | half));
}

/// Rounds to nearest even. What is too large becomes the largest finite value, as in cuBLASLt.
LINFUSE_SHARED float round_to_fp8(float value, DType dtype) {
  const bool e4m3 = dtype == DType::kFloat8E4M3;
  const float largest = e4m3 ? kLargestE4M3 : 57344.0F;
  const float least_normal = e4m3 ? 0x1p-6F : 0x1p-14F;
  const float magnitude = fabsf(value) > largest ? largest : fabsf(value);
  const float binade = magnitude < least_normal ? least_normal : magnitude;
  // Floats of this size are spaced like the fp8 values near `magnitude`, so the addition rounds.
  const float rounder = float_of(bits_of(binade) & 0x7F800000U) * (e4m3 ? 0x1p20F : 0x1p21F);
  return copysignf((magnitude + rounder) - rounder, value);
}

LINFUSE_SHARED std::uint8_t float_to_fp8(float value, DType dtype) {
  if (std::isnan(value)) return 0x7F;
  const float rounded = round_to_fp8(value, dtype);
  if (dtype == DType::kFloat8E5M2)
    return static_cast<std::uint8_t>(float_to_float16(rounded) >> 8U);
  const unsigned half = float_to_float16(rounded / 256.0F);
  return static_cast<std::uint8_t>((half >> 8U & 0x80U) | (half >> 7U & 0x7FU));
}

}  // namespace linfuse
