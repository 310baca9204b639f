#include "dispatch/kernel_list.h"

#include <array>

#include "cpu/kernels.h"
#include "cuda/common/kernels.h"
#include "dispatch/matmul/kernels.h"

namespace linfuse {

template <>
std::span<const Kernel* const> kernel_list() {
  // clang-format off
  static constexpr std::array kKernels{
#ifdef LINFUSE_WITH_CUDA
      &cuda::kDecodeDeep,
      &cuda::kDecodeWide,
#ifdef LINFUSE_WITH_SM90
      &cuda::kWgmma,
      &cuda::kSegmentedLora,
#endif
      &cuda::kLora,
      &cuda::kCublasLt,
      &cuda::kReference,
#endif
      &cpu::kW8A8,
      &cpu::kDecode,
      &cpu::kPrefill,
      &cpu::kReference,
  };
  // clang-format on
  return kKernels;
}

template <>
std::span<const MatmulKernel* const> kernel_list() {
  // clang-format off
  static constexpr std::array kKernels{
#ifdef LINFUSE_WITH_CUDA
      &cuda::kMatmulAsLayer,
      &cuda::kMatmulAsScaledLayer,
      &cuda::kMatmulCublasLt,
      &cuda::kMatmulReference,
#endif
      &cpu::kMatmulAsLayer,
      &cpu::kMatmulStaged,
      &cpu::kMatmulReference,
  };
  // clang-format on
  return kKernels;
}

}  // namespace linfuse
