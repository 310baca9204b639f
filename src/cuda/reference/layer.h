// The layer as its formula reads, for any problem.
#pragma once

#include "core/problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

/// Room for x · Aᵀ.
float* carve_plain_shrunk(const Problem& problem, ScratchCarver& carver);

/// If `products` has data, it holds x · Wᵀ already, before the weight's scales.
void launch_plain_layer(const Problem& problem, const Rows& products, float* shrunk, Stream stream);

}  // namespace linfuse::cuda
