// The mainloop for fp8 whose scales are in blocks. It multiplies x · Wᵀ, where the others have
// W · xᵀ. A thread's sums then belong to few tokens and few blocks, so that scaling takes one
// instruction for each, not two and a load. It ends by turning them into the others' layout.
//
// Math warp w has tokens 16w to 16w + 15 of each 128, and all of the tile's 128 rows.
#pragma once

#include "cuda/common/prologue.h"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/block_scales.cuh"
#include "cuda/sm90/second_sums.cuh"
#include "cuda/sm90/stages.cuh"

namespace linfuse::cuda::sm90 {

template <int kTokens>
class TransposedMainloop {
  static constexpr int kParts = kTokens / kTransposedTile;
  static constexpr int kEights = kTransposedTile / 8;
  static constexpr int kRowBytes = kTransposedTile * sizeof(float);

  /// Of 128 tokens, by 8 rows of W.
  using Part = float[kEights][4];

 public:
  /// `warp` counts the math warps.
  __device__ __forceinline__ TransposedMainloop(const GemmParams& params, Stages& stages, int warp)
      : params_(params), stages_(stages), warp_(warp) {}

  __device__ __forceinline__ void multiply(float (&sums)[kTokens / 8][4], auto format,
                                           BlockCursor& groups, int count) {
    Part parts[kParts] = {};
    Part of_stage = {};
    const int own_scale = 4 * static_cast<int>(scale_place(16 * warp_ + lane_index() / 4));
    const int own_inputs =
        in_uniform_register(params_.weight_bytes + warp_ / 4 * kWarpgroupRows * kPanelBytes);
    // As in `multiply_promoted`.
    const std::uint32_t never = params_.stages == 0;

    groups.begin_stages();
#pragma unroll 1
    do {
      const SharedAddress stage = stages_.wait_until_full();
      for_each_index<kParts>([&]<int kPart>() {
        const SharedAddress inputs = stage + own_inputs + kPart * kTransposedTile * kPanelBytes;
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kPanelBytes / 32; ++step) {
          wgmma_in_place<E4M3>(of_stage, box_descriptor(inputs) + 2 * step,
                               box_descriptor(stage) + 2 * step, step == 0 ? never : 1);
        }
        wgmma_commit();
        if constexpr (kPart == 0) groups.read_stage(format);
        const SharedAddress scales =
            stages_.input_scales(params_) + own_scale + 4 * kPart * kTransposedTile;
        const float tokens[] = {shared_at<float>(scales),
                                shared_at<float>(scales + 4 * scale_place(8))};
        wgmma_wait<0>();
        // The last stage is the room for `transpose`.
        if (kPart == kParts - 1 && count > 1) leave_stage();
        add_scaled(parts[kPart], of_stage, tokens, format.scales);
      });
    } while (--count > 0);

    transpose(sums, parts, stages_.address());
    fence_async_proxy();
    leave_stage();
  }

 private:
  __device__ __forceinline__ void leave_stage() {
    __syncwarp();  // the lane that releases waits for all to have read
    stages_.release(stages_.index());
    stages_.advance();
  }

  __device__ __forceinline__ static void add_scaled(Part& sums, Part& of_stage,
                                                    const float (&tokens)[2],
                                                    const float (&boxes)[2]) {
    pin(of_stage);
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(of_stage[i / 4][i % 4], tokens[i % 4 / 2] * boxes[i / (2 * kEights)], sum);
    }
    pin(sums);
  }

  /// Each pass takes 8 tokens from every warp through `room`.
  __device__ __forceinline__ void transpose(float (&sums)[kTokens / 8][4],
                                            const Part (&parts)[kParts], SharedAddress room) const {
    const int lane = fresh_lane();
    const SharedAddress given = room + 8 * warp_ * kRowBytes;
    const int rows[] = {place_of(params_, warp_, lane / 4), place_of(params_, warp_, lane / 4 + 8)};
    for_each_index<2 * kParts>([&]<int kPass>() {
      constexpr int kHalf = kPass % 2;
      sync_math_warps();  // all wait for the last readers of the room
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const float(&four)[4] = parts[kPass / 2][i];
        store_shared(given + offset_of(lane / 4, 8 * i + lane % 4 * 2),
                     {four[2 * kHalf], four[2 * kHalf + 1]});
      }
      sync_math_warps();  // each waits for the others' tokens
#pragma unroll
      for (int i = 0; i < 4 * 8; ++i) {
        const int giver = i / 4;
        sums[kPass / 2 * kEights + 2 * giver + kHalf][i % 4] = shared_at<float>(
            room + 8 * giver * kRowBytes + offset_of(lane % 4 * 2 + i % 2, rows[i % 4 / 2]));
      }
    });
  }

  /// Among 8 tokens. Any four neighbours, or every other one, have 8 rows in different banks.
  __device__ __forceinline__ static int offset_of(int token, int row) {
    return token * kRowBytes + 4 * (row ^ (token ^ token / 4) % 4 * 8);
  }

  __device__ __forceinline__ static void sync_math_warps() {
    sync_threads<3 + kMaxWarpgroups>(2 * kWarpgroupThreads);
  }

  const GemmParams& params_;
  Stages& stages_;
  int warp_;
};

}  // namespace linfuse::cuda::sm90
