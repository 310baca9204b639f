#include "cuda/decode/stream.cuh"

namespace linfuse::cuda::decode {

void launch_stream_bf16(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  launch_stream<BFloat16>(params, geometry, grid, stream);
}

}  // namespace linfuse::cuda::decode
