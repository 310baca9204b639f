#include "dispatch/kernel_list.h"

#include <array>

#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace linfuse {

std::span<const Kernel* const> kernel_list() {
  static constexpr std::array kKernels{
#ifdef LINFUSE_WITH_CUDA
      &cuda::kDecodeDeep, &cuda::kDecodeWide, &cuda::kWgmma, &cuda::kSegmentedLora, &cuda::kLora,     &cuda::kCublasLt, &cuda::kReference,
#endif
      &cpu::kDecode,      &cpu::kPrefill,     &cpu::kReference,
  };
  return kKernels;
}

}  // namespace linfuse
