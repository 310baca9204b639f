#include "cuda/sm90/params.h"

namespace linfuse::cuda::sm90 {

void launch_gemm(const GemmParams& params, const LaunchShape& shape, Stream stream) {
  switch (variant_of(params.problem).value()) {
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  case Variant::k##Name:                \
    return launch_variant<Variant::k##Name>(params, shape, stream);
#include "formats/formats.def"
  }
}

}  // namespace linfuse::cuda::sm90
