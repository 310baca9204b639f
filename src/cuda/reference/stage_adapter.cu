// Writes a staged adapter to scratch, with a row of blocks for each factor.
#include "adapters/staged_adapter.h"
#include "cuda/common/grid.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse {
namespace {

__global__ void stage_kernel(const __grid_constant__ StagedAdapter adapter) {
  const FactorCopy factor = adapter.factors[blockIdx.y];
  cuda::release_successor();
  cuda::wait_for_predecessor();
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == 0 && threadIdx.x == 0) adapter.write_routing();
  cuda::for_each_element(factor.groups(), 1, [&](std::int64_t group, std::int64_t /*column*/) {
    factor.write_group(group, adapter.dtype);
  });
}

}  // namespace

void cuda::run(const StagedAdapter& adapter, Stream stream) {
  const cuda::DeviceScope scope(adapter.device.index);
  std::int64_t groups = 0;
  for (const auto& factor : adapter.factors) groups = std::max(groups, factor.groups());
  cuda::LaunchShape shape = cuda::plain_shape(groups);
  shape.grid.y = adapter.factor_count;
  shape.overlap = true;
  cuda::launch(stage_kernel, shape, adapter, stream);
}

}  // namespace linfuse
