#include "cuda/decode/stream.h"
#include "cuda/formats/formats.cuh"

namespace linfuse::cuda::decode {

void launch_stream(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  with_format(params.problem,
              [&]<WeightFormat F>() { launch_stream_of<F>(params, geometry, grid, stream); });
}

}  // namespace linfuse::cuda::decode
