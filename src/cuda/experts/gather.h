// Copying each pair's input to its place, for a kernel whose TMA needs an expert's rows together.
#pragma once

#include "cuda/experts/routing.h"

namespace linfuse::cuda::experts {

/// The rows of `up.x` and of `up.base` must be whole, aligned pieces of 16 bytes. This returns `up`
/// with a token for each place.
Problem carve_sorted(const Problem& up, const Routing& routing, ScratchCarver& carver);

/// The next launch starts only once the routing is there. If `blank` has data, it gets zeros at
/// the places without a pair.
void launch_gather(const Problem& up, const Problem& sorted, const Routing& routing, int choices,
                   const Rows& blank, Stream stream);

}  // namespace linfuse::cuda::experts
