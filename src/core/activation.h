// The activations, one element at a time.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "linfuse/linear.h"
#include "linfuse/moe.h"

namespace linfuse {

/// Null for a value that is no activation.
constexpr const char* name_of(Activation activation) {
  switch (activation) {
    case Activation::kNone: return "none";
    case Activation::kRelu: return "relu";
    case Activation::kSilu: return "silu";
    case Activation::kGelu: return "gelu";
    case Activation::kGeluTanh: return "gelu_tanh";
  }
  return nullptr;
}

inline constexpr int kLastActivation = [] {
  int last = 0;
  while (name_of(static_cast<Activation>(last + 1)) != nullptr) ++last;
  return last;
}();

LINFUSE_SHARED float times_sigmoid(float value, float argument) {
#ifdef __CUDA_ARCH__
  // The fast forms are within a few fp32 ulps, and take a quarter of the instructions.
  return __fdividef(value, 1.0F + __expf(-argument));
#else
  return value / (1.0F + std::exp(-argument));
#endif
}

/// 0.5 (1 + tanh(u)) is sigmoid(2u), which does not cancel for negative u.
inline constexpr float kGeluTanhLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluTanhCubic = 0.044715F * kGeluTanhLinear;
inline constexpr float kSqrtHalf = 0.7071067811865476F;

/// Every activation keeps a NaN. `alpha` is Swiglu's.
LINFUSE_SHARED float activate(Activation activation, float z, float alpha = 1.0F) {
  switch (activation) {
    case Activation::kNone: break;
    case Activation::kRelu: return z < 0.0F ? 0.0F : z;
    case Activation::kSilu: return times_sigmoid(z, alpha * z);
    case Activation::kGelu: return 0.5F * z * (1.0F + erff(z * kSqrtHalf));
    case Activation::kGeluTanh:
      return times_sigmoid(z, z * (kGeluTanhLinear + kGeluTanhCubic * z * z));
  }
  return z;
}

/// A gated layer's output, from its activated gate.
LINFUSE_SHARED float combine(float gate, float up) { return gate * up; }

/// An expert's clamps, which keep a NaN.
LINFUSE_SHARED void apply_clamps(const Swiglu& swiglu, float& gate, float& up) {
  const float limit = swiglu.limit;
  gate = gate > limit ? limit : gate;
  up = (up > limit ? limit : up < -limit ? -limit : up) + swiglu.beta;
}

/// A gated layer's output, from its sums.
LINFUSE_SHARED float apply_gate(Activation activation, const Swiglu& swiglu, float gate, float up) {
  apply_clamps(swiglu, gate, up);
  return combine(activate(activation, gate, swiglu.alpha), up);
}

/// Calls `visit` with the activation as a constant, unless there is none. That is one branch for
/// many values.
template <class Visit>
LINFUSE_SHARED void with_activation(Activation activation, const Visit& visit) {
  using enum Activation;
  if (activation == kNone) return;
  switch (activation) {
    case kNone: break;
    case kRelu: return visit(kRelu);
    case kSilu: return visit(kSilu);
    case kGelu: return visit(kGelu);
    case kGeluTanh: return visit(kGeluTanh);
  }
}

}  // namespace linfuse
