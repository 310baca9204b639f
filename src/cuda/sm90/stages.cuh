// The ring of stages. Unlike cuda/common/ring.cuh's, a stage may be filled and read by two blocks,
// and is released after the reader has moved on.
#pragma once

#include <concepts>

#include "cuda/common/warp.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/params.h"

namespace linfuse::cuda::sm90 {

/// The compiler cannot see through a shuffle, so it keeps the value and does not work it out again
/// in every round of a loop.
template <std::integral Word>
__device__ __forceinline__ Word in_register(Word value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

/// Likewise, for a value that all lanes share, which can then stay in a uniform register.
template <std::integral Word>
__device__ __forceinline__ Word in_uniform_register(Word value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// What follows from it can't be worked out ahead of the loader's loops, which have no registers
/// to spare.
__device__ __forceinline__ int fresh_lane() { return in_register(lane_index()); }

/// One warp's place in the ring.
class Stages {
 public:
  __device__ __forceinline__ Stages(const GemmParams& params, Header& header)
      : header_(in_uniform_register(shared_address(&header))),
        stage_bytes_(params.stage_bytes),
        count_(params.stages),
        every_lane_(params.problem.has_adapters()) {
    const Geometry& geometry = params.geometry;
    const int loader = geometry.multicast ? lane_index() % 2 : rank_in_cluster();
    const SharedAddress barriers = in_block(loader, header_ + kEmpty);
    released_ = in_register(lane_index() < geometry.sharers() ? barriers : 0);
  }

  /// The loader waits until the math warps of every block that it fills have released the stage.
  __device__ __forceinline__ SharedAddress wait_until_empty() const {
    Barrier::at(header_ + kEmpty + 8 * index_).wait(parity_ ^ 1);
    return address();
  }

  /// A math warp waits until all of the stage has landed.
  __device__ __forceinline__ SharedAddress wait_until_full() const {
    full().wait(parity_);
    return address();
  }

  /// A whole math warp tells each loader that it is done with stage `index`.
  __device__ __forceinline__ void release(int index) const {
    if (every_lane_) Barrier::at(header_ + kEmpty + 8 * index).arrive();
    arrive_in_cluster(released_ + 8 * index, released_ != 0);
  }

  __device__ __forceinline__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ __forceinline__ void skip(unsigned stages) {
    parity_ ^= (index_ + stages) / count_ % 2;
    index_ = (index_ + stages) % count_;
  }

  [[nodiscard]] __device__ __forceinline__ int index() const { return index_; }
  [[nodiscard]] __device__ __forceinline__ Barrier full() const {
    return Barrier::at(header_ + offsetof(Header, full) + 8 * index_);
  }
  [[nodiscard]] __device__ __forceinline__ AdapterStage& contents() const {
    return static_cast<Header*>(__cvta_shared_to_generic(header_))->contents[index_];
  }
  [[nodiscard]] __device__ __forceinline__ SharedAddress address() const {
    return header_ + sizeof(Header) + index_ * stage_bytes_;
  }
  /// Where x has groups, a stage is one of them.
  [[nodiscard]] __device__ __forceinline__ SharedAddress
  input_scales(const GemmParams& params) const {
    return header_ + params.input_scales_offset + index_ * 4 * params.geometry.tokens;
  }

 private:
  static constexpr SharedAddress kEmpty = offsetof(Header, empty);

  SharedAddress header_;
  int stage_bytes_;
  int count_;
  /// Threads copy the adapters, which racecheck orders only after lanes that arrive themselves.
  bool every_lane_;
  /// The `empty` barriers that this lane arrives on, or 0.
  SharedAddress released_;
  int index_ = 0;
  std::uint32_t parity_ = 0;
};

}  // namespace linfuse::cuda::sm90
