#include "cuda/formats/formats.cuh"
#include "cuda/prefill/gemm.h"

namespace linfuse::cuda::prefill {

void launch_gemm_of_format(const GemmParams& params, const LaunchShape& shape, Stream stream) {
  const auto launch = [&]<WeightFormat F>() { launch_gemm<F>(params, shape, stream); };
  if (params.problem.x.dtype == DType::kFloat16) {
    with_format<Half>(params.problem.weight, launch);
  } else {
    with_format<BFloat16>(params.problem.weight, launch);
  }
}

}  // namespace linfuse::cuda::prefill
