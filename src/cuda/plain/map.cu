// The element-wise map, a tile to a block.
#include "cuda/plain/grid.cuh"
#include "elementwise/tiles.h"

namespace linfuse::elementwise {
namespace {

__global__ void map_kernel(const __grid_constant__ TiledMap job) {
  for (std::int64_t index = blockIdx.x; index < job.tiles; index += gridDim.x) {
    Tile(job, index).compute(static_cast<int>(threadIdx.x), cuda::kPlainThreads);
  }
}

}  // namespace

void run_on_cuda(const TiledMap& job, Stream stream) {
  const cuda::DeviceScope scope(job.map.out.device.index);
  cuda::launch(map_kernel, cuda::plain_shape(job.tiles * cuda::kPlainThreads), job, stream);
}

}  // namespace linfuse::elementwise
