#include "cuda/prefill/gemm.cuh"

namespace linfuse::cuda::prefill {

template void launch_gemm<Int8<Half>>(const GemmParams&, const LaunchShape&, Stream);

}  // namespace linfuse::cuda::prefill
