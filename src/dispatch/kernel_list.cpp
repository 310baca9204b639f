#include "dispatch/kernel_list.h"

#include <algorithm>
#include <array>

#include "cpu/kernels.h"
#include "cuda/common/candidates.h"
#include "cuda/common/kernels.h"
#include "dispatch/matmul/kernels.h"
#include "dispatch/moe/kernels.h"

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
      &cuda::kMma,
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

template <>
std::span<const MoeKernel* const> kernel_list() {
  // clang-format off
  static constexpr std::array kKernels{
#ifdef LINFUSE_WITH_CUDA
      &cuda::kMoeMma,
#ifdef LINFUSE_WITH_SM90
      &cuda::kMoeWgmma,
#endif
      &cuda::kMoeReference,
#endif
      &cpu::kMoeByExpert,
      &cpu::kMoeReference,
  };
  // clang-format on
  return kKernels;
}

std::vector<Offer> ranked_candidates([[maybe_unused]] const Kernel& kernel,
                                     [[maybe_unused]] const Problem& problem,
                                     [[maybe_unused]] const DeviceInfo& device) {
  std::vector<Offer> offers;
#ifdef LINFUSE_WITH_CUDA
  if (&kernel == &cuda::kDecodeDeep) offers = cuda::deep_candidates(problem, device);
  if (&kernel == &cuda::kDecodeWide) offers = cuda::wide_candidates(problem, device);
#ifdef LINFUSE_WITH_SM90
  if (&kernel == &cuda::kWgmma) offers = cuda::wgmma_candidates(problem, device);
#endif
#endif
  std::ranges::stable_sort(offers, {}, &Offer::microseconds);
  return offers;
}

}  // namespace linfuse
