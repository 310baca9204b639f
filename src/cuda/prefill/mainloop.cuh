// Multiplying the ring's stages. Weights go through registers, where they are converted while the
// tensor cores work on the ones before; x stays in shared memory.
#pragma once

#include "cuda/formats/format.cuh"
#include "cuda/prefill/stages.cuh"
#include "cuda/prefill/tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace linfuse::cuda::prefill {

/// One thread's sums, by 8 tokens, in the layout of ptx/mma.cuh.
template <int kMaxTokens>
using Sums = float[kMaxTokens / 8][4];

/// Calls `visit.template operator()<tokens>()`. Only the loops around `wgmma` are compiled for each
/// width, which keeps a fine choice of widths cheap.
template <int kLeast, int kMost, class Visit>
__device__ __forceinline__ void with_width(int tokens, const Visit& visit) {
  if constexpr (kLeast == kMost) {
    visit.template operator()<kLeast>();
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2 / kTokenStep * kTokenStep;
    if (tokens <= kMiddle) {
      with_width<kLeast, kMiddle>(tokens, visit);
    } else {
      with_width<kMiddle + kTokenStep, kMost>(tokens, visit);
    }
  }
}

template <WeightFormat F, int kTokens>
class Mainloop {
  using T = typename F::Element;
  static constexpr int kRowBytes = kInputRowBytes / F::kSteps;
  static constexpr int kLoads = kRowBytes / 32;
  static constexpr int kHalfSteps = kStageInputs / 32;
  /// Conversion frees the loaded registers, so the next stage's can be read while products run.
  static constexpr bool kReadsAhead = F::kSteps > 1;

 public:
  __device__ __forceinline__ Mainloop(const GemmParams& params, Stages& stages, Sums<kTokens>& sums,
                                      int place)
      : stages_(stages),
        sums_(sums),
        place_(place),
        offset_(swizzled<kRowBytes>(place, lane_index() / 16)),
        weight_bytes_(kept(params.geometry.weight_bytes())) {}

  __device__ __forceinline__ void multiply_base(const F& format, int count) {
    std::uint32_t packed[kLoads][4];
    std::uint32_t a[2][kHalfSteps][4];
    SharedAddress stage = 0;
    const auto read_next_stage = [&] {
      stage = stages_.wait_until_full();
      if constexpr (kReadsAhead) read(packed, stage, 0, kLoads);
    };
    const auto convert_half = [&](int half) {
      if constexpr (!kReadsAhead) read(packed, stage, half * kLoads / 2, kLoads / 2);
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) {
        const int step = half * kHalfSteps + i;
        format.fragment(a[half][i], packed[step / F::kSteps], step % F::kSteps);
      }
    };
    const auto multiply_half = [&](int half) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) multiply(a[half][i], stage, half * kHalfSteps + i);
      wgmma_commit();
    };

    // No product is in flight from one round to the next, or ptxas would keep its registers
    // throughout the kernel, once for each width.
    read_next_stage();
    convert_half(0);
#pragma unroll 1
    do {
      multiply_half(0);
      convert_half(1);
      multiply_half(1);
      const int previous = stages_.index();
      stages_.advance();
      if (count > 1) read_next_stage();
      wgmma_wait<1>();
      convert_half(0);
      wgmma_wait<0>();
      stages_.release(previous);
    } while (--count > 0);
  }

  /// Four planes of B at a time. Returns whether any of the adapters has a gain or a bias.
  __device__ __forceinline__ bool multiply_adapters(int rows) {
    int planes;
#pragma unroll 1
    do {
      const SharedAddress stage = stages_.wait_until_full();
      planes = __shfl_sync(kAllLanes, stages_.adapter_planes(), 0);
      fence_async_proxy();
#pragma unroll
      for (int first = 0; first < kRowBytes / 16; first += 4) {
        if (first >= planes) break;
        std::uint32_t b[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          load_matrices(b[i], stage + ((first + 2 * i + lane_index() / 16) * rows + place_) * 16);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; ++i) multiply(b[i], stage, first / 2 + i);
        wgmma_commit();
        wgmma_wait<0>();
      }
      stages_.release(stages_.index());
      stages_.advance();
    } while (planes > 0);
    return planes == kTileEndsAdjusted;
  }

 private:
  __device__ __forceinline__ void read(std::uint32_t (&packed)[kLoads][4], SharedAddress stage,
                                       int first, int count) const {
#pragma unroll
    for (int load = first; load < first + count; ++load) {
      load_matrices(packed[load], stage + (offset_ ^ 32 * load));
    }
  }

  __device__ __forceinline__ void multiply(std::uint32_t (&a)[4], SharedAddress stage, int step) {
    wgmma<T>(sums_, a, box_descriptor(stage + weight_bytes_) + 2 * step);
  }

  Stages& stages_;
  Sums<kTokens>& sums_;
  int place_;
  int offset_;
  int weight_bytes_;
};

}  // namespace linfuse::cuda::prefill
