// A product with a matrix that is stored [K, N], read where it lies.
#pragma once

#include "core/strided.h"

namespace linfuse::cpu {

/// sums = a · b for each matrix of the batch. `a` [..., M, K] and `sums` are fp32, `b` [..., K, N]
/// is of any floating type, and all have contiguous rows.
void multiply_by_columns(const TensorView& a, const TensorView& b, const TensorView& sums,
                         int threads);

}  // namespace linfuse::cpu
