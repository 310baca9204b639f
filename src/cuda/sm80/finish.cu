// After split-K: a thread adds the splits of four columns in order, and applies the epilogue.
#include "cuda/common/grid.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/sm80/output.cuh"

namespace linfuse::cuda::sm80 {
namespace {

__global__ void finish_kernel(const __grid_constant__ Params params) {
  release_successor();
  wait_for_predecessor();
  const Partials& partials = params.partials;
  for_each_element(params.pairs.count, partials.half_stride / 4, [&](int pair, int quad) {
    Float4 sums[2] = {};
#pragma unroll 4
    for (int split = 0; split < partials.splits; ++split) {
      sums[0] += Float4::at(partials.at(split, pair, 0, 4 * quad));
      if (params.problem.gated()) sums[1] += Float4::at(partials.at(split, pair, 1, 4 * quad));
    }
    const AdapterData& adapters = params.problem.adapters;
    const int slot = params.problem.has_adapters() ? adapters.slot(adapters.id(pair), 0, 1) : -1;
    OutputColumns(params.problem, 0, 4 * quad).write(pair, PairAdapter::of(params, slot), sums);
  });
}

}  // namespace

void launch_finish(const Params& params, Stream stream) {
  LaunchShape shape =
      plain_shape(std::int64_t{params.pairs.count} * params.partials.half_stride / 4);
  shape.overlap = true;
  launch(finish_kernel, shape, params, stream);
}

}  // namespace linfuse::cuda::sm80
