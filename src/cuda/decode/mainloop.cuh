// Multiplying the ring's stages. Weights are the 16-row operand, so tokens pad only to 8.
#pragma once

#include "cuda/box.cuh"
#include "cuda/decode/work.cuh"
#include "cuda/float4.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"

namespace linfuse::cuda::decode {

/// One warp's sums, in the layout of ptx/mma.cuh.
template <Geometry kGeometry>
using Sums = float[kGeometry.row_tiles][kGeometry.token_tiles][4];

/// The first row of a box that `warp` multiplies.
template <Geometry kGeometry>
__device__ __forceinline__ int first_row_of(int warp) {
  return warp / kGeometry.k_warps * kGeometry.row_tiles * 16;
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void multiply_by_warp(Sums<kGeometry>& sums, SharedAddress stage,
                                                 int warp,
                                                 const F (&formats)[kGeometry.row_tiles]) {
  constexpr int kWarpPieces = kGeometry.warp_bytes / 16;
  const int lane = lane_index();
  const int first_piece = warp % kGeometry.k_warps * kWarpPieces;
  const int weight_row = first_row_of<kGeometry>(warp) + lane % 16;
  const SharedAddress inputs = stage + kGeometry.weight_bytes();

  // One ldmatrix of x serves two steps, and one of the weights serves F::kSteps.
  std::uint32_t x[kGeometry.token_tiles][4];
  std::uint32_t packed[kGeometry.row_tiles][4];
#pragma unroll
  for (int step = 0; step < kWarpPieces / 2 * F::kSteps; ++step) {
#pragma unroll
    for (int t = 0; t < kGeometry.token_tiles; ++t) {
      if (step % 2 != 0) break;
      const int piece = first_piece * F::kSteps + 2 * step + lane / 8;
      load_matrices(x[t], inputs + box_offset<kGeometry.tokens()>(8 * t + lane % 8, piece));
    }
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
      if (step % F::kSteps == 0) {
        const int piece = first_piece + 2 * step / F::kSteps + lane / 16;
        load_matrices(packed[r], stage + box_offset<kGeometry.rows()>(weight_row + 16 * r, piece));
      }
      std::uint32_t a[4];
      formats[r].fragment(a, packed[r], step % F::kSteps);
#pragma unroll
      for (int t = 0; t < kGeometry.token_tiles; ++t) {
        mma<typename F::Element>(sums[r][t], a, x[t][step % 2 * 2], x[t][step % 2 * 2 + 1]);
      }
    }
  }
}

/// Where all warps share x, `wgmma` multiplies while they convert the next weights. With `mma`, a
/// warp does one or the other, which at 32 tokens is no faster than the memory.
template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void multiply_by_warpgroup(Sums<kGeometry>& sums, SharedAddress stage,
                                                      int warp,
                                                      const F (&formats)[kGeometry.row_tiles]) {
  constexpr int kLoads = kGeometry.warp_bytes / 32;
  const int lane = lane_index();
  const int weight_row = first_row_of<kGeometry>(warp) + lane % 16;
  const std::uint64_t inputs = box_descriptor(stage + kGeometry.weight_bytes());
  std::uint32_t packed[kLoads][kGeometry.row_tiles][4];
  const auto read_weights = [&](int load) {
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
      load_matrices(packed[load][r], stage + box_offset<kGeometry.rows()>(weight_row + 16 * r,
                                                                          2 * load + lane / 16));
    }
  };
  fence_async_proxy();
  read_weights(0);
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    if (load + 1 < kLoads) read_weights(load + 1);
    std::uint32_t a[F::kSteps][kGeometry.row_tiles][4];
#pragma unroll
    for (int i = 0; i < F::kSteps * kGeometry.row_tiles; ++i) {
      const int r = i % kGeometry.row_tiles;
      formats[r].fragment(a[i / kGeometry.row_tiles][r], packed[load][r], i / kGeometry.row_tiles);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < F::kSteps * kGeometry.row_tiles; ++i) {
      const int r = i % kGeometry.row_tiles;
      const int piece = 2 * (load * F::kSteps + i / kGeometry.row_tiles);
      wgmma<typename F::Element>(sums[r], a[i / kGeometry.row_tiles][r],
                                 inputs + box_offset<kGeometry.tokens()>(0, piece) / 16);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  for (auto& tile : sums) pin(tile);
}

/// Keeps the last stage, and returns it.
template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ SharedAddress multiply(Sums<kGeometry>& sums, Ring& ring,
                                                  StageRange stages, int warp,
                                                  const F (&formats)[kGeometry.row_tiles]) {
  for (int index = stages.begin;;) {
    const SharedAddress stage = ring.wait_until_full();
    if constexpr (kHasWgmma && kGeometry.k_warps == 1) {
      multiply_by_warpgroup<F, kGeometry>(sums, stage, warp, formats);
    } else {
      multiply_by_warp<F, kGeometry>(sums, stage, warp, formats);
    }
    if (++index == stages.end) return stage;
    ring.release();
    ring.advance();
  }
}

/// A tile's sums, moved into the ring stage that the mainloop kept. That turns fragments into runs
/// of neighbouring rows, and lets any thread add up, in order, the warps that split K.
template <Geometry kGeometry>
class StagedSums {
  static constexpr int kPitch = kGeometry.rows() + 4;  // spreads a fragment over all banks
  static constexpr int kWarpFloats = kGeometry.tokens() * kPitch;
  static_assert(kGeometry.k_warps * kWarpFloats * 4 <= kGeometry.stage_bytes(1));

 public:
  __device__ __forceinline__ StagedSums(const Sums<kGeometry>& sums, SharedAddress stage, int warp)
      : data_(static_cast<float*>(__cvta_shared_to_generic(stage))) {
    float* mine = data_ + warp % kGeometry.k_warps * kWarpFloats + lane_index() % 4 * 2 * kPitch +
                  first_row_of<kGeometry>(warp) + lane_index() / 4;
    sync_threads<1>(kMathThreads);  // no warp is still multiplying this stage
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
#pragma unroll
      for (int t = 0; t < kGeometry.token_tiles; ++t) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mine[(8 * t + i % 2) * kPitch + 16 * r + i / 2 * 8] = sums[r][t][i];
      }
    }
    sync_threads<1>(kMathThreads);  // every warp's sums are there
  }

  /// Four rows, from a multiple of 4.
  [[nodiscard]] __device__ __forceinline__ Float4 total(int token, int row) const {
    const float* first = data_ + token * kPitch + row;
    Float4 sum = Float4::at(first);
#pragma unroll
    for (int warp = 1; warp < kGeometry.k_warps; ++warp)
      sum += Float4::at(first + warp * kWarpFloats);
    return sum;
  }

 private:
  float* data_;
};

}  // namespace linfuse::cuda::decode
