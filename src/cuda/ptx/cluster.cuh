// Thread block clusters, whose blocks reach into each other's shared memory.
#pragma once

#include "cuda/ptx/hopper.cuh"
#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

/// This block's place in its cluster, that of the cluster in the grid, and how many there are.
__device__ __forceinline__ int rank_in_cluster() {
  int rank = 0;
  LINFUSE_HOPPER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ int cluster_index() {
  int index = 0;
  LINFUSE_HOPPER_ASM("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ int cluster_count() {
  int count = 1;
  LINFUSE_HOPPER_ASM("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

/// Where this block's `address` lies in the cluster's block `rank`.
__device__ __forceinline__ SharedAddress in_block(int rank, SharedAddress address) {
  LINFUSE_HOPPER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Arrives on the cluster's barrier. It publishes only the `Barrier::init` calls before it.
__device__ __forceinline__ void cluster_arrive() {
  LINFUSE_HOPPER_ASM("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::
                         : "memory");
}

__device__ __forceinline__ void cluster_wait() {
  LINFUSE_HOPPER_ASM("barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void arrive_in_cluster(SharedAddress barrier, bool wanted) {
  LINFUSE_HOPPER_ASM(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0;"
      "  @wanted mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
      "r"(static_cast<int>(wanted))
      : "memory");
}

/// Writes 16 bytes to a block of the cluster, and counts them on a barrier there.
__device__ __forceinline__ void send(SharedAddress destination, const float (&values)[4],
                                     SharedAddress barrier) {
  LINFUSE_HOPPER_ASM(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(destination),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

}  // namespace linfuse::cuda
