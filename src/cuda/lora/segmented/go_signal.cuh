#pragma once

#include "cuda/lora/segmented/go_signal.h"
#include "cuda/ptx/flag.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::lora::segmented {

/// A replayed graph finds the word still raised, so this must land before the GEMM can start.
__device__ __forceinline__ void arm(GoSignal signal) {
  store_flag(signal.word, signal.armed);
  __threadfence();
}

/// It follows the wait, which has made the earlier kernel's writes visible, so it needs no fence.
__device__ __forceinline__ void raise(GoSignal signal) {
  store_flag(signal.word, signal.armed + 1);
}

/// If a call on another stream has taken the word, this waits for the whole shrink instead.
__device__ __forceinline__ void wait_for(GoSignal signal) {
  std::uint64_t seen = 0;
  do {
    seen = acquire_flag(signal.word);
  } while (seen == signal.armed);
  if (seen != signal.armed + 1) wait_for_predecessor();
}

}  // namespace linfuse::cuda::lora::segmented
