// A product of two matrices as a call of the linear layer.
#pragma once

#include "dispatch/planner.h"
#include "matmul/problem.h"

namespace linfuse {

/// out = a · bᵀ for three matrices. They have plain rows, and a and b one floating type.
Problem layer_of(const TensorView& a, const TensorView& b, const TensorView& out);

}  // namespace linfuse
