// Programmatic dependent launch. Before sm_90 kernels never overlap, and these do nothing.
#pragma once

namespace linfuse::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kLaunchesOverlap = true;
#else
inline constexpr bool kLaunchesOverlap = false;
#endif

/// Returns when the previous kernel of the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once some thread of every block has called this.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace linfuse::cuda
