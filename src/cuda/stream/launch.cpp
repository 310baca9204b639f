#include "cuda/stream/params.h"

namespace linfuse::cuda::stream {

void launch_stream(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  switch (variant_of(params.problem).value()) {
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  case Variant::k##Name:                \
    return launch_variant<Variant::k##Name>(params, geometry, grid, stream);
#include "formats/formats.def"
  }
}

}  // namespace linfuse::cuda::stream
