#pragma once

#include "cuda/common/go_signal.h"
#include "cuda/ptx/flag.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda {

/// One warp of each block of the sender calls this. It waits for the kernel before, and lets the
/// next one know when that has ended: by the signal, or without one, by not starting until then.
/// Arming needs no fence, as a receiver that gets there first only waits for longer. Nor does
/// raising, as the wait has made the earlier kernel's writes visible.
template <class Meanwhile>
__device__ __forceinline__ void hand_over(GoSignal signal, const Meanwhile& meanwhile) {
  const bool sends = signal.word != nullptr && (threadIdx.x % 32 | blockIdx.x | blockIdx.y) == 0;
  if (sends) store_flag(signal.word, signal.armed);
  __syncwarp();
  if (signal.word != nullptr) release_successor();
  meanwhile();
  wait_for_predecessor();
  if (sends) store_flag(signal.word, signal.armed + 1);
  if (signal.word == nullptr) release_successor();
}

/// If the word is not this call's, the receiver waits for the sender's end instead, and this
/// returns true.
__device__ __forceinline__ bool wait_for(GoSignal signal) {
  std::uint64_t seen = 0;
  do {
    seen = acquire_flag(signal.word);
  } while (seen == signal.armed);
  if (seen != signal.armed + 1) wait_for_predecessor();
  return seen != signal.armed + 1;
}

/// The receiver calls this once the sender has ended, or a replayed graph would find it raised.
__device__ __forceinline__ void lower(GoSignal signal) {
  if (signal.word != nullptr && (threadIdx.x | blockIdx.x | blockIdx.y) == 0)
    store_flag(signal.word, 0);
}

}  // namespace linfuse::cuda
