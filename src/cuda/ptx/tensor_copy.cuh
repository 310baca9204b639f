// Hopper's TMA, which moves boxes of a matrix that a tensor map describes. A copy to the block's
// own memory says `shared::cta`, because on sm_120 `shared::cluster` is a call into the driver.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/hopper.cuh"
#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasTma = true;
#else
inline constexpr bool kHasTma = false;
#endif

/// True in one lane of a converged warp, the same one each time.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected = 0;
  LINFUSE_HOPPER_ASM("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
                     : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  LINFUSE_HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Arrives, and keeps the phase open until `bytes` have landed.
__device__ __forceinline__ void arrive_expecting(Barrier barrier, int bytes) {
  LINFUSE_HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address()),
                     "r"(bytes)
                     : "memory");
}

/// The same without an arrival, which must follow.
__device__ __forceinline__ void expect(Barrier barrier, int bytes) {
  LINFUSE_HOPPER_ASM("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes)
                     : "memory");
}

/// Needs no map. Both addresses and `bytes` are multiples of 16.
__device__ __forceinline__ void load_run(SharedAddress destination, const void* source, int bytes,
                                         Barrier barrier) {
  LINFUSE_HOPPER_ASM(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// A branch around it would make the loader spill.
__device__ __forceinline__ void arrive_for(Barrier barrier, int threads, bool wanted) {
  LINFUSE_HOPPER_ASM(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;"
      "  @wanted mbarrier.arrive.shared.b64 _, [%0], %1; }" ::"r"(barrier.address()),
      "r"(threads), "r"(static_cast<int>(wanted))
      : "memory");
}

/// What lies outside the matrix reads as zeros.
__device__ __forceinline__ void load_box(SharedAddress box, const CUtensorMap& map, int row,
                                         int column, Barrier barrier) {
  LINFUSE_HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(box),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

/// With `streams`, L2 gives up a copy's lines before any other.
__device__ __forceinline__ std::uint64_t cache_policy(bool streams) {
  std::uint64_t policy = 0;
  if (streams) {
    LINFUSE_HOPPER_ASM("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    LINFUSE_HOPPER_ASM("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void load_box(SharedAddress box, const CUtensorMap& map, int row,
                                         int column, Barrier barrier, std::uint64_t policy) {
  LINFUSE_HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(box),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// Fills the same place, and counts on the same barrier, in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(SharedAddress box, const CUtensorMap& map,
                                                  int row, int column, Barrier barrier) {
  LINFUSE_HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(box),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address()), "h"(std::uint16_t{3})
      : "memory");
}

/// What lies outside the matrix is dropped.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int row, int column,
                                          SharedAddress box) {
  LINFUSE_HOPPER_ASM(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(box)
      : "memory");
}

/// Waits until this thread's `store_box` calls have read their boxes.
__device__ __forceinline__ void wait_for_stored_boxes() {
  LINFUSE_HOPPER_ASM("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace linfuse::cuda
