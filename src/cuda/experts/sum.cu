#include "adapters/pool_table.h"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/grid.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/experts/sum.h"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::experts {
namespace {

constexpr int kWarpColumns = 4 * 32;
constexpr int kChoicesAtOnce = 8;

struct Params {
  MoeProblem problem;
  Rows outputs;
  const int* places;
};

struct Choice {
  std::int64_t row = -1;  ///< of the outputs; negative if it has none
  float weight = 0.0F;
  bool is_bad = false;
};

__device__ __forceinline__ Choice choice_of(const Params& params, std::int64_t token, int choice) {
  const MoeProblem& p = params.problem;
  if (choice >= p.choices) return {};
  const std::int64_t pair = token * p.choices + choice;
  const std::int64_t row = params.places != nullptr ? params.places[pair] : pair;
  const float weight = p.expert_weights.load(token, choice);
  const std::int64_t expert = p.expert(token, choice);
  if (expert < 0 || expert >= p.experts) return {.is_bad = expert >= 0};
  return {row, weight};
}

/// A warp takes some columns of a token, and each lane looks up one of its choices.
__global__ void __launch_bounds__(kPlainThreads, 3)
    sum_kernel(const __grid_constant__ Params params) {
  const MoeProblem& p = params.problem;
  // In this order, or the next call's blocks would crowd onto the few SMs that have room.
  wait_for_predecessor();
  release_successor();
  const auto visit = [&](std::int64_t token, std::int64_t stretch) {
    const std::int64_t column = stretch * kWarpColumns + 4 * lane_index();
    const float* outputs = static_cast<const float*>(params.outputs.data) + column;
    const Problem& layer = lane_index() % 2 == 0 ? p.up : p.down;
    const std::int64_t id = layer.has_adapters() ? layer.adapters.id(token) : -1;
    bool is_bad = false;
    Float4 sum = {};
    for (int first = 0; first < p.choices; first += kChoicesAtOnce) {
      const Choice own = choice_of(params, token, first + lane_index() % kChoicesAtOnce);
      is_bad |= own.is_bad;
      Float4 values[kChoicesAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kChoicesAtOnce; ++i) {
        const std::int64_t row = __shfl_sync(kAllLanes, own.row, i);
        if (row >= 0 && column < p.down.n) {
          values[i] = Float4::at(outputs + row * params.outputs.stride);
        }
      }
#pragma unroll
      for (int i = 0; i < kChoicesAtOnce; ++i) {
        const float weight = __shfl_sync(kAllLanes, own.weight, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] = fmaf(weight, values[i][j], sum[j]);
      }
    }
    const int slot = layer.adapters.slot(id, 0, p.experts);
    is_bad = __any_sync(kAllLanes, is_bad || (slot >= 0 && !is_loaded(layer.adapters, slot)));
    if (column >= p.down.n) return;
    const auto count = static_cast<int>(std::min<std::int64_t>(p.down.n - column, 4));
    Quad(p.out, token, column, count).store(is_bad ? Float4{NAN, NAN, NAN, NAN} : sum);
  };
  for_each_element<32>(p.tokens, ceil_div(p.down.n, kWarpColumns), visit);
}

}  // namespace

void launch_sum(const MoeProblem& problem, const Rows& outputs, const int* places, Stream stream) {
  LaunchShape shape = plain_shape(problem.tokens * ceil_div(problem.down.n, kWarpColumns) * 32);
  shape.overlap = true;
  launch(sum_kernel, shape, Params{problem, outputs, places}, stream);
}

}  // namespace linfuse::cuda::experts
