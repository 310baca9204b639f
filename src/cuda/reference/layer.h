// The layer as its formula reads, for any problem.
#pragma once

#include "core/moe_problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

/// Room for x · Aᵀ.
float* carve_plain_shrunk(const Problem& problem, ScratchCarver& carver);

/// If `products` has data, it holds x · Wᵀ already, before the weight's scales.
void launch_plain_layer(const Problem& problem, const Rows& products, float* shrunk, Stream stream);

/// One of `moe`'s two layers, with a row of `out` for each pair. x has one for each
/// `pairs_per_input`.
void launch_plain_experts(const MoeProblem& moe, const Problem& layer, int pairs_per_input,
                          float* shrunk, Stream stream);

}  // namespace linfuse::cuda
