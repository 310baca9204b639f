// The scratch of `moe`'s two products, and the last launch of every `moe` kernel.
#pragma once

#include "core/moe_problem.h"
#include "core/scratch.h"

namespace linfuse::cuda::experts {

/// Room for so many hidden states, in whole pieces of 16 bytes.
inline Rows carve_hidden(const MoeProblem& problem, std::int64_t rows, ScratchCarver& carver) {
  const std::int64_t stride = round_up(problem.down.k, 8);
  return {carver.take<std::uint16_t>(rows * stride), stride, problem.up.x.dtype};
}

/// Room for so many outputs of the down projection, in fp32.
inline Rows carve_outputs(const MoeProblem& problem, std::int64_t rows, ScratchCarver& carver) {
  const std::int64_t stride = round_up(problem.down.n, 4);
  return {carver.take<float>(rows * stride), stride, DType::kFloat32};
}

/// Writes the weighted sum of each token's `outputs`, in the order of its choices. They lie at
/// their pairs' `places`, or in order if that is null. It reads none whose expert is not one of the
/// problem's, and makes NaN of a row with a bad id.
void launch_sum(const MoeProblem& problem, const Rows& outputs, const int* places, Stream stream);

}  // namespace linfuse::cuda::experts
