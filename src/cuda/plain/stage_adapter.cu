// Writes a staged adapter to scratch.
#include "cuda/plain/grid.cuh"
#include "lora/staged_adapter.h"

namespace linfuse {
namespace {

__global__ void stage_kernel(const __grid_constant__ StagedAdapter adapter) {
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) adapter.write_table();
  cuda::for_each_element(adapter.groups, 1,
                         [&](std::int64_t group, std::int64_t) { adapter.write_group(group); });
}

__global__ void clear_kernel(std::int32_t* id) { *id = 0; }

}  // namespace

void stage_on_cuda(const StagedAdapter& adapter, Stream stream) {
  const cuda::DeviceScope scope(adapter.device.index);
  cuda::launch(stage_kernel, cuda::plain_shape(adapter.groups), adapter, stream);
  // The layer may read a pool while the launch before it still runs, and ids only after. So the id
  // has a launch of its own, which keeps the layer behind the one above.
  cuda::launch(clear_kernel, {dim3(1), 1}, adapter.id, stream);
}

}  // namespace linfuse
