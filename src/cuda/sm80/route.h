// Sorting `moe`'s pairs by expert on the device.
#pragma once

#include "core/moe_problem.h"
#include "core/scratch.h"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

Routing carve_routing(const MoeProblem& problem, int tile_tokens, ScratchCarver& carver);

/// Fills in the routing's tiles and order. A pair whose id names no expert is in none.
void launch_route(const MoeProblem& problem, const Routing& routing, Stream stream);

/// Writes each routed pair's input to the problem's `base`, in its own expert's order of inputs.
void launch_reorder(const Params& params, Stream stream);

}  // namespace linfuse::cuda::sm80
