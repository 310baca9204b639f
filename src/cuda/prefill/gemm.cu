#include "cuda/formats/formats.cuh"
#include "cuda/prefill/gemm.h"

namespace linfuse::cuda::prefill {

void launch_gemm(const GemmParams& params, const LaunchShape& shape, Stream stream) {
  with_format(params.problem, [&]<WeightFormat F>() { launch_gemm_of<F>(params, shape, stream); });
}

}  // namespace linfuse::cuda::prefill
