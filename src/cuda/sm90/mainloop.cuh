// Multiplying the ring's stages. Weights go through registers if they need converting, and x stays
// in shared memory.
#pragma once

#include <bit>

#include "cuda/formats/format.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/groups.cuh"
#include "cuda/sm90/stages.cuh"
#include "cuda/sm90/tile.cuh"

namespace linfuse::cuda::sm90 {

/// One thread's sums, by 8 tokens, in the layout of ptx/mma.cuh.
template <int kMaxTokens, class Operand = float>
using Sums = SumOf<Operand>[kMaxTokens / 8][4];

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
  using Operand = typename F::Operand;
  static constexpr int kPanels = panels_for(F::kSteps, kTokens);
  static constexpr int kRowBytes = kPanels * kPanelBytes / F::kSteps;
  static constexpr int kLoads = kRowBytes / 32;
  /// A stage is converted and multiplied two steps at a time.
  static constexpr int kPairs = 2 * kPanels;
  /// Conversion frees the loaded registers, so the next stage's can be read while products run.
  static constexpr bool kReadsAhead = F::kSteps > 1;
  /// Narrow tiles have the registers for a whole stage's fragments, and so wait less often.
  static constexpr int kBuffers = kTokens <= 64 ? kPairs : 2;

 public:
  __device__ __forceinline__ Mainloop(const GemmParams& params, Stages& stages, int place)
      : stages_(stages),
        place_(place),
        offset_(swizzled<kRowBytes>(place, lane_index() / 16)),
        weight_bytes_(params.weight_bytes) {}

  __device__ __forceinline__ void multiply_base(Sums<kTokens, Operand>& sums, F format,
                                                GroupCursor<F>& groups, int count,
                                                const Problem& problem) {
    if constexpr (std::is_same_v<Operand, E4M3> && promotes_at(kTokens)) {
      if (!problem.weight.fast_accum) return multiply_stages<true>(sums, format, groups, count);
    }
    if constexpr (F::kSteps == 1 && kTokens <= kNarrowTokens) {
      // A gate needs its rows in another order.
      if (needs_no_conversion<F>(problem.weight) && !problem.gated()) {
        return multiply_in_place(sums, count);
      }
    }
    multiply_stages<false>(sums, format, groups, count);
  }

  /// Returns whether any of the adapters has a gain or a bias.
  __device__ __forceinline__ bool multiply_adapters(Sums<kTokens>& sums, int rows) {
    constexpr int kAtOnce = std::min(kLoads, kPlanesAtOnce / 2);
    AdapterStage contents;
#pragma unroll 1
    do {
      const SharedAddress stage = stages_.wait_until_full();
      contents = std::bit_cast<AdapterStage>(
          in_uniform_register(std::bit_cast<std::uint32_t>(stages_.contents())));
      if (contents.planes > 0) fence_async_proxy();
#pragma unroll
      for (int first = 0; first < kLoads; first += kAtOnce) {
        if (2 * first >= contents.planes) break;
        std::uint32_t b[kAtOnce][4];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          load_matrices(b[i], stage + ((2 * (first + i) + lane_index() / 16) * rows + place_) * 16);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          wgmma<typename F::Element>(sums, b[i], inputs(stage, first + i));
        }
        wgmma_commit();
        wgmma_wait<0>();
      }
      stages_.release(stages_.index());
      stages_.advance();
    } while (!contents.ends_tile);
    return contents.adjusted;
  }

 private:
  /// Without the way through registers, the products of successive stages can overlap. Only narrow
  /// tiles gain from that.
  __device__ __forceinline__ void multiply_in_place(Sums<kTokens, Operand>& sums, int count) {
    const int first_byte =
        in_uniform_register(place_ / kWarpgroupRows * kWarpgroupRows * kRowBytes);
    int previous = -1;
#pragma unroll 1
    do {
      const SharedAddress stage = stages_.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kLoads; ++step) {
        wgmma_in_place<Operand>(sums, box_descriptor(stage + first_byte) + 2 * step,
                                inputs(stage, step));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) stages_.release(previous);
      previous = stages_.index();
      stages_.advance();
    } while (--count > 0);
    wgmma_wait<0>();
    stages_.release(previous);
  }

  /// If `kPromotes`, each stage's sums start afresh and are added up in fp32.
  template <bool kPromotes>
  __device__ __forceinline__ void multiply_stages(Sums<kTokens, Operand>& sums, F format,
                                                  GroupCursor<F>& groups, int count) {
    Sums<kTokens, Operand> of_stage;
    auto& running = kPromotes ? of_stage : sums;
    std::uint32_t packed[kLoads][4];
    std::uint32_t a[kBuffers][2][4];
    SharedAddress stage = 0;
    const auto read_next_stage = [&] {
      stage = stages_.wait_until_full();
      if constexpr (kReadsAhead) read(packed, stage, 0, kLoads);
    };
    const auto convert = [&](int pair) {
      if constexpr (!kReadsAhead) read(packed, stage, 2 * pair, 2);
#pragma unroll
      for (int step = 2 * pair; step < 2 * pair + 2; ++step) {
        format.fragment(a[pair % kBuffers][step % 2], packed[step / F::kSteps], step % F::kSteps);
      }
    };
    const auto multiply = [&](int pair) {
      wgmma_fence();
      if (pair == 0) {
        wgmma<Operand, !kPromotes>(running, a[0][0], inputs(stage, 0));
      } else {
        wgmma<Operand>(running, a[pair % kBuffers][0], inputs(stage, 2 * pair));
      }
      wgmma<Operand>(running, a[pair % kBuffers][1], inputs(stage, 2 * pair + 1));
      wgmma_commit();
      groups.template advance<32 * kPairs>(format, 32 * (pair + 1));
    };

    // No product is in flight from one round to the next, or ptxas would keep its registers
    // throughout the kernel, once for each width.
    groups.begin(format);
    read_next_stage();
    convert(0);
#pragma unroll 1
    do {
      multiply(0);
#pragma unroll
      for (int pair = 1; pair < kPairs; ++pair) {
        if (pair >= kBuffers) wgmma_wait<kBuffers - 1>();
        convert(pair);
        multiply(pair);
      }
      const int previous = stages_.index();
      stages_.advance();
      if (count > 1) read_next_stage();
      wgmma_wait<kBuffers - 1>();
      convert(0);
      wgmma_wait<0>();
      stages_.release(previous);
      if constexpr (kPromotes) {
        pin(of_stage);
        add_to(sums, of_stage);
      }
    } while (--count > 0);
  }

  __device__ __forceinline__ void read(std::uint32_t (&packed)[kLoads][4], SharedAddress stage,
                                       int first, int count) const {
#pragma unroll
    for (int load = first; load < first + count; ++load) {
      load_matrices(packed[load], stage + (offset_ ^ 32 * load));
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t inputs(SharedAddress stage,
                                                                int step) const {
    return box_descriptor(stage + weight_bytes_) +
           (step / 4 * kTokens * kPanelBytes + step % 4 * 32) / 16;
  }

  Stages& stages_;
  int place_;
  int offset_;
  int weight_bytes_;
};

}  // namespace linfuse::cuda::sm90
