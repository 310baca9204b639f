// y[t] = Σ_c expert_weights[t, c] · down[e](act(gate[e](x[t])) · up[e](x[t])), e = expert_ids[t, c]
//
// Each of an expert's projections is the layer of linear.h, with token t's adapter.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string_view>

#include "linfuse/linear.h"

namespace linfuse {

/// With g = min(gate, limit) and u = clamp(up, -limit, limit), a gated expert's hidden state is
/// act(g) · (u + beta), where SiLU is g · sigmoid(alpha · g). GPT-OSS has 7, 1.702 and 1.
struct Swiglu {
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1.0F;
  float beta = 0.0F;

  bool operator==(const Swiglu&) const = default;
};

/// One projection of every expert.
struct ExpertLayer {
  WeightView weight;               ///< [E, N, K]
  std::optional<TensorView> bias;  ///< [E, N]
  std::optional<PoolView> adapters;
};

struct MoeArgs {
  TensorView x;         ///< [..., H]
  ExpertLayer gate_up;  ///< [E, 2I, H] with a gate, or [E, I, H] without
  ExpertLayer down;     ///< [E, H, I]
  /// int32 or int64 [..., choices]. A negative id adds nothing. One past the experts throws on the
  /// CPU, and makes its row NaN on the GPU.
  TensorView expert_ids;
  TensorView expert_weights;  ///< of any floating type, shaped like `expert_ids`
  TensorView out;             ///< [..., H]
  Activation activation = Activation::kSilu;
  Swiglu swiglu;
  std::optional<TensorView> adapter_ids;  ///< as in `linear`, for both pools
  std::string_view kernel;
  bool batch_invariant = false;
};

/// The hidden state is rounded to x's type, and the weighted sum once, from fp32.
LINFUSE_API void moe(const MoeArgs& args, Scratch scratch, Stream stream = nullptr);

/// The most scratch that this call needs on any leading part of its tokens.
LINFUSE_API std::size_t max_scratch_bytes(const MoeArgs& args);

LINFUSE_API Explanation explain(const MoeArgs& args);

}  // namespace linfuse
