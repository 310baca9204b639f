// The activations of core/activation.h, a vector at a time. Each is within a few fp32 ulps of its
// argument, and keeps a NaN.
#if defined(LINFUSE_CPU_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_ACTIVATION_INL_H
#undef LINFUSE_CPU_ACTIVATION_INL_H
#else
#define LINFUSE_CPU_ACTIVATION_INL_H
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "core/activation.h"
#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

/// The highest power comes first.
template <std::size_t kTerms>
HWY_INLINE Vec polynomial(const std::array<float, kTerms>& coefficients, Vec x) {
  Vec sum = splat(coefficients[0]);
  for (std::size_t i = 1; i < kTerms; ++i) sum = hn::MulAdd(sum, x, splat(coefficients[i]));
  return sum;
}

/// e^x as 2^n e^r, with |r| at most ln(2) / 2. It is 0 below -87, and overflows as it should.
HWY_INLINE Vec exponential(Vec x) {
  // Floats near this are whole numbers, so adding it rounds and leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  // The high part has 9 significant bits, so its product with n is exact.
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  // Taylor's series, whose first omitted term is below 2^-27.
  constexpr std::array kSeries{1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                               1.0F / 6,    0.5F,       1.0F,       1.0F};

  x = hn::Min(hn::Max(x, splat(-87.5F)), splat(89.0F));  // n from -126 to 128
  const Vec rounded = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Vec n = rounded - splat(kRounder);
  const Vec r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  // 2^(n - 1), since 2^128 is no float.
  const auto half_power = hn::ShiftLeft<23>(hn::BitCast(Words(), rounded) + hn::Set(Words(), 126));
  return splat(2.0F) * polynomial(kSeries, r) * hn::BitCast(Floats(), half_power);
}

HWY_INLINE Vec times_sigmoid(Vec value, Vec argument) {
  return value / (splat(1.0F) + exponential(hn::Neg(argument)));
}

/// The normal distribution's tail beyond a = |z| is e^(-a² / 2) t P(t), with t = 1 / (1 + 0.3 a).
/// P is a least-squares fit at Chebyshev nodes, within 1.8e-7 relative for a up to 13.5; the tail
/// underflows before that.
HWY_INLINE Vec normal_cdf(Vec z) {
  constexpr std::array kTailFit{0.0364378393F, -0.160268322F, 0.21143207F,  -0.0581668988F,
                                0.130831555F,  0.09925621F,   0.120854534F, 0.119623028F};
  const Vec one = splat(1.0F);
  const Vec t = one / hn::MulAdd(splat(0.3F), hn::Abs(z), one);
  const Vec tail = exponential(splat(-0.5F) * z * z) * t * polynomial(kTailFit, t);
  return hn::IfThenElse(hn::Lt(z, zeros()), tail, one - tail);
}

HWY_INLINE Vec activate(Activation activation, Vec z) {
  switch (activation) {
    case Activation::kNone: break;
    case Activation::kRelu: return hn::IfThenZeroElse(hn::Lt(z, zeros()), z);
    case Activation::kSilu: return times_sigmoid(z, z);
    case Activation::kGelu: return z * normal_cdf(z);
    case Activation::kGeluTanh:
      return times_sigmoid(z, z * hn::MulAdd(splat(kGeluTanhCubic), z * z, splat(kGeluTanhLinear)));
  }
  return z;
}

/// `values` has room for a whole number of vectors.
HWY_INLINE void activate_all(Activation activation, float* values, std::int64_t count) {
  if (activation == Activation::kNone) return;
  for (std::int64_t i = 0; i < count; i += kLanes)
    store(activate(activation, load(values + i)), values + i);
}

/// Gives each activated gate the layer's output.
HWY_INLINE void combine_all(float* gates, const float* ups, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes)
    store(load(gates + i) * load(ups + i), gates + i);
}

/// Both of those, with an expert's clamps.
HWY_INLINE void apply_gates(Activation activation, const Swiglu& swiglu, float* gates,
                            const float* ups, std::int64_t count) {
  const Vec limit = splat(swiglu.limit);
  // Min and Max may drop a NaN.
  const auto at_most_limit = [&](Vec z)
                                 HWY_ATTR { return hn::IfThenElse(hn::Gt(z, limit), limit, z); };
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Vec gate = at_most_limit(load(gates + i));
    const Vec up = hn::Neg(at_most_limit(hn::Neg(at_most_limit(load(ups + i)))));
    const Vec activated = activation == Activation::kSilu
                              ? times_sigmoid(gate, splat(swiglu.alpha) * gate)
                              : activate(activation, gate);
    store(activated * (up + splat(swiglu.beta)), gates + i);
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
