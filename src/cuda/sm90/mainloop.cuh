// Multiplying the ring's stages. Weights go through registers if they need converting, and x stays
// in shared memory.
#pragma once

#include <bit>

#include "cuda/formats/format.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/groups.cuh"
#include "cuda/sm90/second_sums.cuh"
#include "cuda/sm90/stages.cuh"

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

template <WeightFormat F, int kTokens, bool kWide>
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
      : params_(params),
        stages_(stages),
        place_(place),
        offset_(swizzled<kRowBytes>(place, lane_index() / 16)),
        weight_bytes_(params.weight_bytes) {}

  __device__ __forceinline__ void multiply_base(Sums<kTokens, Operand>& sums, F format,
                                                auto& groups, int count) {
    const Problem& problem = params_.problem;
    if constexpr (kHasInputGroups<F> || (kWide && kTokens <= kNarrowTokens)) {
      multiply_promoted(sums, format, groups, count);
    } else {
      if constexpr (std::is_same_v<Operand, E4M3>) {
        if (!problem.weight.fast_accum) return multiply_promoted(sums, format, groups, count);
      }
      if constexpr (F::kSteps == 1 && kTokens <= kNarrowTokens) {
        // A gate needs its rows in another order.
        if (needs_no_conversion<F>(problem.weight) && !problem.gated()) {
          return multiply_in_place(sums, count);
        }
      }
      multiply_stages(sums, format, groups, count);
    }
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
    const int first_byte = first_byte_of_warpgroup();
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

  /// Each stage's sums start afresh and are added up in fp32, a share of the tokens at a time.
  __device__ __forceinline__ void multiply_promoted(Sums<kTokens>& sums, F format, auto& groups,
                                                    int count) {
    constexpr bool kInPlace = !kWide && kTokens > kMaxNarrowPromoted;
    using Shares = SecondSums<F, kTokens, kWide>;
    const int first_byte = first_byte_of_warpgroup();
    std::uint32_t packed[kLoads][4];
    SharedAddress stage = 0;
    const auto read_next_stage = [&] {
      stage = stages_.wait_until_full();
      if constexpr (!kInPlace) read(packed, stage, 0, kLoads);
    };
    Shares shares;
    // If ptxas knew that this is 0, it would give each share registers of its own, and spill.
    const std::uint32_t never = params_.stages == 0;
    const auto multiply = [&]<int kShare>() {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kLoads; ++step) {
        const std::uint32_t x = inputs(stage, step) + Shares::first(kShare) * kPanelBytes / 16;
        const std::uint32_t adds = step == 0 ? never : 1;
        if constexpr (kInPlace) {
          wgmma_in_place<Operand>(shares.template of<kShare>(),
                                  box_descriptor(stage + first_byte) + 2 * step, x, adds);
        } else {
          wgmma<Operand>(shares.template of<kShare>(), packed[step], x, adds);
        }
      }
      wgmma_commit();
    };

    groups.begin_stages();
    read_next_stage();
#pragma unroll 1
    do {
      const int index = stages_.index();
      const SharedAddress scales = stages_.input_scales(params_) + lane_index() % 4 * 16;
      for_each_index<Shares::kAtOnce>(multiply);
      groups.read_stage(format);
      for_each_index<Shares::kCount>([&]<int kShare>() {
        constexpr int kLater = Shares::kCount - 1 - kShare;
        shares.template read_scales<kShare>(scales);
        wgmma_wait<std::min(kLater, Shares::kAtOnce - 1)>();
        if constexpr (kLater == 0) {
          if (kHasInputGroups<F>)
            __syncwarp();  // the lane that releases waits for all to have read
          stages_.release(index);
          stages_.advance();
          if (count > 1) read_next_stage();
        }
        shares.template add<kShare>(sums, format);
        if constexpr (kLater >= Shares::kAtOnce)
          multiply.template operator()<kShare + Shares::kAtOnce>();
      });
    } while (--count > 0);
  }

  [[nodiscard]] __device__ __forceinline__ int first_byte_of_warpgroup() const {
    return in_uniform_register(place_ / kWarpgroupRows * kWarpgroupRows * kRowBytes);
  }

  __device__ __forceinline__ void multiply_stages(Sums<kTokens, Operand>& sums, F format,
                                                  GroupCursor<F>& groups, int count) {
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
      wgmma<Operand>(sums, a[pair % kBuffers][0], inputs(stage, 2 * pair));
      wgmma<Operand>(sums, a[pair % kBuffers][1], inputs(stage, 2 * pair + 1));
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
           step / 4 * params_.geometry.tokens * (kPanelBytes / 16) + step % 4 * 2;
  }

  const GemmParams& params_;
  Stages& stages_;
  int place_;
  int offset_;
  int weight_bytes_;
};

}  // namespace linfuse::cuda::sm90
