// The element-wise map, a tile to a block.
#include "cuda/common/grid.cuh"
#include "strided/map_tiles.h"

namespace linfuse::cuda {
namespace {

__global__ void map_kernel(const __grid_constant__ elementwise::TiledMap job) {
  for (std::int64_t index = blockIdx.x; index < job.tiles; index += gridDim.x) {
    elementwise::Tile(job, index).compute(static_cast<int>(threadIdx.x), kPlainThreads);
  }
}

}  // namespace

void run(const elementwise::TiledMap& job, Stream stream) {
  const DeviceScope scope(job.map.out.device.index);
  launch(map_kernel, plain_shape(job.tiles * kPlainThreads), job, stream);
}

}  // namespace linfuse::cuda
