// The second set of sums that fp8's products go to for one stage. The registers hold it for only a
// share of the tokens at a time.
#pragma once

#include <utility>

#include "cuda/formats/format.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/params.h"

namespace linfuse::cuda::sm90 {

template <int kCount, int kIndex = 0, class Visit>
__device__ __forceinline__ void for_each_index(const Visit& visit) {
  if constexpr (kIndex < kCount) {
    visit.template operator()<kIndex>();
    for_each_index<kCount, kIndex + 1>(visit);
  }
}

template <WeightFormat F, int kTokens, bool kWide>
class SecondSums {
  /// Wider tiles leave the registers for only smaller shares.
  static constexpr int kRoomyTokens = kHasInputGroups<F> ? (kWide ? 192 : 96) : 208;
  static constexpr int kMostTokens = kTokens > kRoomyTokens ? 48 : 64;
  static constexpr int kSteps = kTokens / kTokenStep;

 public:
  static constexpr int kCount = ceil_div(kTokens, kMostTokens);
  /// With two, one share is added up while the next is multiplied.
  static constexpr int kAtOnce = kWide ? 2 : 1;

  /// A share's first token.
  LINFUSE_SHARED static constexpr int first(int share) {
    return (share * (kSteps / kCount) + std::min(share, kSteps % kCount)) * kTokenStep;
  }

  template <int kShare>
  __device__ __forceinline__ auto& of() {
    return reinterpret_cast<float(&)[eights(kShare)][4]>(sums_[kShare % kAtOnce]);
  }

  /// Those of x, if it has groups. `scales` is this thread's first in the stage.
  template <int kShare>
  __device__ __forceinline__ void read_scales(SharedAddress scales) {
    if constexpr (kHasInputGroups<F>) {
#pragma unroll
      for (int i = 0; i < eights(kShare) / 2; ++i) {
        scales_[i] = shared_at<float4>(scales + 4 * (first(kShare) + i * kTokenStep));
      }
    }
  }

  template <int kShare>
  __device__ __forceinline__ void add(float (&sums)[kTokens / 8][4], const F& format) {
    auto& share = of<kShare>();
    auto& own = reinterpret_cast<float(&)[eights(kShare)][4]>(sums[first(kShare) / 8]);
    pin(share);
    if constexpr (kHasInputGroups<F>) {
#pragma unroll
      for (int i = 0; i < eights(kShare); i += 2) {
        const float4 four = scales_[i / 2];
        format.add_scaled(own[i], share[i], {four.x, four.y});
        format.add_scaled(own[i + 1], share[i + 1], {four.z, four.w});
      }
    } else {
      add_to(own, share);
    }
    pin(own);
  }

 private:
  LINFUSE_SHARED static constexpr int eights(int share) {
    return (first(share + 1) - first(share)) / 8;
  }

  static constexpr int kMostSteps = ceil_div(kSteps, kCount);

  float sums_[kAtOnce][2 * kMostSteps][4] = {};
  float4 scales_[kMostSteps];
};

}  // namespace linfuse::cuda::sm90
