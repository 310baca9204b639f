#pragma once

#include "core/problem.h"

namespace linfuse::cuda {

/// Ends a layer without adapters. `products` is x · Wᵀ in fp32, before the scales of W's rows.
void launch_epilogue(const Problem& problem, const Rows& products, Stream stream);

}  // namespace linfuse::cuda
