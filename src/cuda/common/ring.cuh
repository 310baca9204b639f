// A ring of shared-memory stages between the warps that fill them and the warps that read them.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

/// One warp's place in the ring. All warps visit the same stages in the same order.
class Ring {
 public:
  __device__ __forceinline__ Ring(const std::uint64_t* full, const std::uint64_t* empty,
                                  SharedAddress memory, int stage_bytes, int stages)
      : full_(full), empty_(empty), memory_(memory), stage_bytes_(stage_bytes), stages_(stages) {}

  /// One thread calls this, before a block-wide barrier.
  __device__ __forceinline__ void init(int fill_arrivals, int readers) const {
    for (int stage = 0; stage < stages_; ++stage) {
      Barrier(full_[stage]).init(fill_arrivals);
      Barrier(empty_[stage]).init(readers);
    }
  }

  /// A filler waits until every reading thread has released the stage.
  __device__ __forceinline__ SharedAddress wait_until_empty() const {
    Barrier(empty_[stage_]).wait(parity_ ^ 1);
    return stage();
  }

  /// A reader waits until every filler's copies have landed.
  __device__ __forceinline__ SharedAddress wait_until_full() const {
    full().wait(parity_);
    return stage();
  }

  [[nodiscard]] __device__ __forceinline__ Barrier full() const { return Barrier(full_[stage_]); }

  __device__ __forceinline__ void release() const { Barrier(empty_[stage_]).arrive(); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ SharedAddress stage() const {
    return memory_ + stage_ * stage_bytes_;
  }

  const std::uint64_t* full_;
  const std::uint64_t* empty_;
  SharedAddress memory_;
  int stage_bytes_;
  int stages_;
  int stage_ = 0;
  std::uint32_t parity_ = 0;
};

}  // namespace linfuse::cuda
