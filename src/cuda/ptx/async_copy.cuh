// Copies from global to shared memory that bypass the registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

/// Copies 16 bytes if `wanted` is not 0; or, if `zeros`, writes that many without looking at
/// `source`. With a branch in place of `wanted`, the compiler repeats the set-up of every copy.
/// With `kReadAhead`, L2 fetches 256 bytes at a time, which DRAM serves faster.
/// An eviction hint would gain about 2%, but ptxas 13.0 makes an illegal instruction of some copies
/// that have one.
template <bool kReadAhead = false>
__device__ __forceinline__ void copy_async(SharedAddress destination, const void* source,
                                           unsigned wanted = 1, bool zeros = false) {
#define LINFUSE_COPY(hint)                                                                       \
  asm volatile(                                                                                  \
      "{ .reg .pred wanted, zeros; setp.ne.u32 wanted, %2, 0; setp.ne.u32 zeros, %3, 0;"         \
      "  @wanted cp.async.cg.shared.global" hint " [%0], [%1], 16, zeros; }" ::"r"(destination), \
      "l"(source), "r"(wanted), "r"(static_cast<int>(zeros))                                     \
      : "memory")
  if constexpr (kReadAhead) {
    LINFUSE_COPY(".L2::256B");
  } else {
    LINFUSE_COPY("");
  }
#undef LINFUSE_COPY
}

/// Copies 4 bytes, which go through L1.
__device__ __forceinline__ void copy_word_async(SharedAddress destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source)
               : "memory");
}

/// A whole warp copies `bytes`, a multiple of 16, and then calls `arrive_after_runs`, which counts
/// as kRunArrivals on `barrier`.
__device__ __forceinline__ void copy_run_async(SharedAddress destination, const std::byte* source,
                                               int bytes, Barrier barrier) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 != 0) return;
  asm volatile(
      "mbarrier.expect_tx.shared.b64 [%3], %2;"
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
#else
  for (int offset = threadIdx.x % 32 * 16; offset < bytes; offset += 32 * 16) {
    copy_async(destination + offset, source + offset);
  }
#endif
}

inline constexpr int kRunArrivals = 32;

__device__ __forceinline__ void arrive_after_runs(Barrier barrier) {
#if __CUDA_ARCH__ >= 900
  barrier.arrive();
#else
  barrier.arrive_after_copies();
#endif
}

/// Loads a line into L1, and does not wait for it.
__device__ __forceinline__ void touch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Waits for this thread's `copy_async` calls.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Closes a group of this thread's `copy_async` calls.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most `kPending` groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace linfuse::cuda
