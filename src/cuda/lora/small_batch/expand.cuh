#pragma once

#include "cuda/lora/small_batch/finish_work.cuh"
#include "cuda/lora/spill.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda::lora::small_batch {

/// The output warps write scale * B · (x · Aᵀ) for `rows` rows of one slice. Tokens are the columns
/// of the product, so none sees another's NaN, and rows past the last land in padding.
template <class T>
__device__ __forceinline__ void expand(const FinishHeader& header, const Segment& segment,
                                       int slice, int rows, SharedAddress b, SharedAddress shrunk,
                                       float* deltas) {
  constexpr int kTilesAtOnce = 4;
  constexpr int kTileStep = 16 * (kOutputThreads / 32);
  const int lane = lane_index();
  const int pass_rows = header.share.pass_rows;
  const int planes = ceil_div<unsigned>(segment.slices[slice].rank, kFactorPadding);
  const float scale = segment.slices[slice].scale;
  const int member = lane % 4 * 2;
  const int members = segment.count;
  shrunk += 2 * (lane % 8 * header.share.shrunk_pitch + segment.slice_units[slice] * kUnitRanks +
                 (lane & 8));
  float* const even = deltas + member * (pass_rows + kDeltaSkew) + lane / 4;
  float* const odd = even + pass_rows + kDeltaSkew;
  Barrier(header.gathered).wait(0);

#pragma unroll 1
  for (int first = threadIdx.x / 32 * 16; first < rows; first += kTilesAtOnce * kTileStep) {
    float sums[kTilesAtOnce][4] = {};
#pragma unroll 1
    for (int plane = 0; plane < planes; plane += 2) {
      std::uint32_t x[2];
      std::uint32_t a[kTilesAtOnce][4];
      load_matrices(x, shrunk + 16 * plane);
      // An odd last plane is read twice; the second time it meets the zeros that pad x · Aᵀ.
      const SharedAddress mine =
          b + 16 * (min(plane + lane / 16, planes - 1) * pass_rows + first + lane % 16);
#pragma unroll
      for (int tile = 0; tile < kTilesAtOnce; ++tile) {
        load_matrices(a[tile],
                      mine + (first + tile * kTileStep < rows ? 16 * tile * kTileStep : 0));
      }
#pragma unroll
      for (int tile = 0; tile < kTilesAtOnce; ++tile) mma<T>(sums[tile], a[tile], x[0], x[1]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kTilesAtOnce; ++i) {
      const int row = first + i / 4 * kTileStep;
      if (row < rows && member + i % 2 < members) {
        (i % 2 == 0 ? even : odd)[row + i % 4 / 2 * 8] = scale * sums[i / 4][i % 4];
      }
    }
  }
}

/// Adds what the spilled values of x · Aᵀ give to the deltas that `expand` wrote.
__device__ __forceinline__ void expand_spilled(const FinishParams& params,
                                               const FinishHeader& header, const Segment& segment,
                                               std::int64_t first_token, int slice, int rows,
                                               SharedAddress b, SharedAddress shrunk,
                                               float* deltas) {
  const int pass_rows = header.share.pass_rows;
  sync_threads<1>(kOutputThreads);  // each delta waits for the thread that wrote it
#pragma unroll 1
  for (int index = threadIdx.x; index < segment.count * rows; index += kOutputThreads) {
    const int member = index / rows;
    const int row = index - member * rows;
#pragma unroll 1
    for (int r = 0; r < segment.slices[slice].rank; ++r) {
      const int place = segment.slice_units[slice] * kUnitRanks + r;
      const SharedAddress rounded = shrunk + 2 * (member * header.share.shrunk_pitch + place);
      if (shared_at<std::uint16_t>(rounded) != kSpilled) continue;
      const float* chunk =
          params.shrunk.unit(first_token + segment.tokens[member], place / kUnitRanks) +
          place % kUnitRanks;
      float value = 0.0F;
#pragma unroll 1
      for (int i = 0; i < header.spilled_chunks; ++i) value += __ldcg(chunk + i * kUnitRanks);
      const SharedAddress factor =
          b + 16 * (r / kFactorPadding * pass_rows + row) + 2 * (r % kFactorPadding);
      deltas[member * (pass_rows + kDeltaSkew) + row] +=
          segment.slices[slice].scale * value *
          unpack_pair<Half>(shared_at<std::uint16_t>(factor)).x;
    }
  }
}

}  // namespace linfuse::cuda::lora::small_batch
