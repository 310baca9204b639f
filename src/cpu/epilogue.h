#pragma once

#include "cpu/tile.h"

namespace linfuse::cpu {

/// Takes a tile's sums, laid out by `sums_of`, through bias, activation, gate and residual, and
/// rounds them into the output.
void finish_tile(const Problem& problem, const Tile& tile, float* sums);

}  // namespace linfuse::cpu
