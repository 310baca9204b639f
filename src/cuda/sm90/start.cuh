// A block's start: its barriers, and the wait for the caller's tensors.
#pragma once

#include "cuda/common/go_signal.cuh"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/sm90/stages.cuh"

namespace linfuse::cuda::sm90 {

inline constexpr int kWeightWarp = 0;
inline constexpr int kInputWarp = 1;

/// The routing may leave a block nothing to do.
template <class S>
__device__ __forceinline__ bool finds_work(const GemmParams& params) {
  __threadfence();  // empties L1, which may hold an earlier call's tiles
  if (S(params).has_work()) return true;
  if (blockIdx.x == 0) {
    wait_for_predecessor();  // the next launch takes this one's end for its predecessor's too
    lower(params.go);
  }
  return false;
}

/// A warp sets up barriers one after another, so many share the work. The two that stream W and x
/// meanwhile work out their first tile.
__device__ __forceinline__ void set_up(const GemmParams& params, Header& header, int warp) {
  const Geometry& geometry = params.geometry;
  const bool adapted = params.problem.has_adapters();
  if (elect_one()) {
    if (warp == kWeightWarp) {
      prefetch_map(params.weights[0]);
    } else if (warp == kInputWarp) {
      prefetch_map(params.last_x);
      prefetch_map(params.x);
    } else {
      const int helper = warp - 2;
      if (helper < geometry.warpgroups) {
        Barrier(header.residual_landed[helper]).init(4);
        Barrier(header.sums_landed[helper]).init(1);
      } else if (helper == kMaxWarpgroups) {
        Barrier(header.inputs_ready).init(32);
        if (params.boxed_output) prefetch_map(params.out);
      }
      const int warp_arrivals = geometry.sharers() + (adapted ? 32 : 0);
#pragma unroll 1
      for (int stage = blockDim.x / 32 - 1 - warp; stage < params.stages;
           stage += blockDim.x / 32 - 2) {
        Barrier(header.full[stage]).init(1 + (adapted ? kWarpgroupThreads : 0));
        Barrier(header.empty[stage]).init(4 * geometry.warpgroups * warp_arrivals);
      }
      fence_async_proxy();  // TMA counts on these barriers
    }
  }
  if (geometry.blocks() > 1) cluster_arrive();
}

/// Every warp calls this once, before it uses a barrier.
__device__ __forceinline__ void wait_for_set_up(const Geometry& geometry) {
  sync_from_anywhere<2 + kMaxWarpgroups>();
  // Blocks that split K need each other's only at the end.
  if (geometry.multicast) cluster_wait();
}

/// Until the caller's tensors may be read. With adapters, the input warp watches the signal for
/// all.
__device__ __forceinline__ void wait_for_inputs(const GemmParams& params, Header& header,
                                                bool watches = false) {
  if (!params.problem.has_adapters()) {
    wait_for_predecessor();
  } else if (watches) {
    wait_for(params.go);
    Barrier(header.inputs_ready).arrive();
  } else {
    Barrier(header.inputs_ready).wait(0);
  }
}

}  // namespace linfuse::cuda::sm90
