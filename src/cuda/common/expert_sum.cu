#include "adapters/pool_table.h"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/expert_sum.h"
#include "cuda/common/grid.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda {
namespace {

struct Params {
  MoeProblem problem;
  Rows outputs;
};

__device__ bool has_bad_adapter(const MoeProblem& problem, const Problem& layer,
                                std::int64_t token) {
  const int slot = problem.slot(layer, token, 0);
  return slot >= 0 && !is_loaded(layer.adapters, slot);
}

__global__ void expert_sum_kernel(const __grid_constant__ Params params) {
  const MoeProblem& p = params.problem;
  release_successor();
  wait_for_predecessor();
  for_each_element(p.tokens, params.outputs.stride / 4, [&](std::int64_t token, std::int64_t quad) {
    bool is_bad = has_bad_adapter(p, p.up, token) || has_bad_adapter(p, p.down, token);
    const float* outputs =
        reinterpret_cast<const float*>(params.outputs.row(token * p.choices)) + 4 * quad;
    Float4 sum = {};
#pragma unroll 4
    for (int choice = 0; choice < p.choices; ++choice) {
      const std::int64_t expert = p.expert(token, choice);
      is_bad |= expert >= p.experts;
      if (expert < 0 || expert >= p.experts) continue;
      const float weight = p.expert_weights.load(token, choice);
      const Float4 output = Float4::at(outputs + choice * params.outputs.stride);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] = fmaf(weight, output[i], sum[i]);
    }
    const auto count = static_cast<int>(std::min<std::int64_t>(p.down.n - 4 * quad, 4));
    Quad(p.out, token, 4 * quad, count).store(is_bad ? Float4{NAN, NAN, NAN, NAN} : sum);
  });
}

}  // namespace

void launch_expert_sum(const MoeProblem& problem, const Rows& outputs, Stream stream) {
  LaunchShape shape = plain_shape(problem.tokens * outputs.stride / 4);
  shape.overlap = true;
  launch(expert_sum_kernel, shape, Params{problem, outputs}, stream);
}

}  // namespace linfuse::cuda
