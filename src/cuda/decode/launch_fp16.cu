#include "cuda/decode/stream.cuh"

namespace linfuse::cuda::decode {

void launch_stream_fp16(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  launch_stream<Half>(params, geometry, grid, stream);
}

}  // namespace linfuse::cuda::decode
