// The last launch of every `moe` kernel.
#pragma once

#include "core/moe_problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

/// Room for each pair's output of the down projection, in fp32.
inline Rows carve_expert_outputs(const MoeProblem& problem, ScratchCarver& carver) {
  const std::int64_t stride = round_up(problem.down.n, 4);
  return {carver.take<float>(problem.pairs() * stride), stride, DType::kFloat32};
}

/// Writes the weighted sum of each token's `outputs`, in the order of its choices. It reads none
/// whose expert is not one of the problem's, and makes NaN of a row with a bad id.
void launch_expert_sum(const MoeProblem& problem, const Rows& outputs, Stream stream);

}  // namespace linfuse::cuda
