// The 16-bit conversions, over every value and every tie.
#include "core/dtype.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

namespace linfuse::test {
namespace {

struct Half {
  const char* name;
  int mantissa_bits;
  int bias;
  float (*widen)(std::uint16_t);
  std::uint16_t (*narrow)(float);

  [[nodiscard]] int infinity() const { return (2 * bias + 1) << mantissa_bits; }
  /// What the format's definition says that non-negative `bits` mean, with no infinity.
  [[nodiscard]] double value_of(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits - (exponent << mantissa_bits);
    return exponent == 0
               ? std::ldexp(mantissa, 1 - bias - mantissa_bits)
               : std::ldexp(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
  }
};

std::ostream& operator<<(std::ostream& stream, const Half& half) { return stream << half.name; }

constexpr int kSign = 0x8000;

using Conversions = testing::TestWithParam<Half>;

TEST_P(Conversions, EveryFiniteValueWidensExactlyAndComesBack) {
  const Half& half = GetParam();
  for (int bits = 0; bits < half.infinity(); ++bits) {
    ASSERT_EQ(half.widen(bits), half.value_of(bits)) << bits;
    ASSERT_EQ(half.widen(bits | kSign), -half.value_of(bits)) << bits;
    ASSERT_EQ(half.narrow(half.widen(bits)), bits);
    ASSERT_EQ(half.narrow(half.widen(bits | kSign)), bits | kSign);
  }
}

TEST_P(Conversions, RoundToNearestWithTiesToEvenUpToInfinity) {
  const Half& half = GetParam();
  for (int bits = 0; bits < half.infinity(); ++bits) {
    const auto tie = static_cast<float>((half.value_of(bits) + half.value_of(bits + 1)) / 2);
    ASSERT_EQ(half.narrow(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(half.narrow(tie), bits + bits % 2);
    ASSERT_EQ(half.narrow(-tie), (bits + bits % 2) | kSign);
    ASSERT_EQ(half.narrow(std::nextafter(tie, INFINITY)), bits + 1);
  }
}

TEST_P(Conversions, InfinitiesAndNansKeepTheirKind) {
  const Half& half = GetParam();
  EXPECT_EQ(half.widen(half.infinity()), INFINITY);
  EXPECT_EQ(half.narrow(-INFINITY), half.infinity() | kSign);
  for (int bits = half.infinity() + 1; bits < kSign; ++bits) {
    ASSERT_TRUE(std::isnan(half.widen(bits))) << bits;
  }
  // Rounding the payload would turn these into an infinity and a zero.
  for (const std::uint32_t bits : {0x7F800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(half.widen(half.narrow(std::bit_cast<float>(bits))))) << bits;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , Conversions,
    testing::Values(Half{"float16", 10, 15, float16_to_float, float_to_float16},
                    Half{"bfloat16", 7, 127, bfloat16_to_float, float_to_bfloat16}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace linfuse::test
