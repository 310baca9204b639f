// A product of two matrices as a call of the linear layer.
#pragma once

#include "core/matmul_problem.h"
#include "dispatch/planner.h"

namespace linfuse {

/// out = a · bᵀ for three matrices. They have plain rows, and a and b one type.
Problem layer_of(const TensorView& a, const TensorView& b, const TensorView& out);

/// Why the problem's layout is not that of a layer, or null.
const char* unlike_a_layer(const MatmulProblem& problem);

/// With the problem's bias and activation, but not its scales.
Problem layer_of(const MatmulProblem& problem);

/// The layer's own choice, as the offer of a matmul kernel.
Offer offer_as(const Problem& layer, const DeviceInfo& device);

}  // namespace linfuse
