// The values of the 4-bit codes that are no integers.
#pragma once

#include <array>
#include <cmath>

#include "core/dtype.h"

namespace linfuse {

inline constexpr float kLargestE2M1 = 6.0F;

/// Bit 3 is the sign, and the others count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
LINFUSE_SHARED constexpr float e2m1_value(int bits) {
  const int exponent = bits >> 1 & 3;
  const int halves = exponent == 0 ? bits & 1 : (2 + (bits & 1)) << (exponent - 1);
  return static_cast<float>(halves) * ((bits & 8) != 0 ? -0.5F : 0.5F);
}

/// Of the nearest value. A tie goes to the even code.
LINFUSE_SHARED int e2m1_bits(float value) {
  const float size = std::fabs(value);
  const int index = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} +
                    int{size >= 1.75F} + int{size > 2.5F} + int{size >= 3.5F} + int{size > 5.0F};
  return index | static_cast<int>(bits_of(value) >> 28U & 8U);
}

/// From the QLoRA paper (Dettmers et al., 2023), appendix E.
LINFUSE_SHARED constexpr float nf4_value(int bits) {
  constexpr std::array kValues{-1.0F,
                               -0.6961928009986877F,
                               -0.5250730514526367F,
                               -0.39491748809814453F,
                               -0.28444138169288635F,
                               -0.18477343022823334F,
                               -0.09105003625154495F,
                               0.0F,
                               0.07958029955625534F,
                               0.16093020141124725F,
                               0.24611230194568634F,
                               0.33791524171829224F,
                               0.44070982933044434F,
                               0.5626170039176941F,
                               0.7229568362236023F,
                               1.0F};
  return kValues[bits];
}

/// Of the nearest value.
LINFUSE_SHARED int nf4_bits(float value) {
  int index = 0;
  for (int lower = 0; lower < 15; ++lower) {
    index += int{value > (nf4_value(lower) + nf4_value(lower + 1)) / 2};
  }
  return index;
}

}  // namespace linfuse
