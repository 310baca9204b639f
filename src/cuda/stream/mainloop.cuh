// Multiplying the ring's stages. Weights are the 16-row operand, so tokens pad only to 8.
#pragma once

#include "cuda/common/box.cuh"
#include "cuda/common/float4.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stream/groups.cuh"
#include "cuda/stream/work.cuh"

namespace linfuse::cuda::stream {

/// One warp's sums, in the layout of ptx/mma.cuh.
template <Geometry kGeometry, class Operand = float>
using Sums = SumOf<Operand>[kGeometry.row_tiles][kGeometry.token_tiles][4];

/// The first row of a box that `warp` multiplies.
template <Geometry kGeometry>
__device__ __forceinline__ int first_row_of(int warp) {
  return warp / kGeometry.k_warps * kGeometry.row_tiles * 16;
}

/// One lane's `ldmatrix` rows within a stage. A row past the end of a box reads the last one again.
template <WeightFormat F, Geometry kGeometry>
class StageReader {
 public:
  /// Of 32 bytes of weights each, per warp and stage.
  static constexpr int kLoads = kGeometry.warp_bytes / 32;

  __device__ __forceinline__ StageReader(const StageLayout& layout, int warp) : layout_(layout) {
    const int lane = lane_index();
    const int first_piece = warp % kGeometry.k_warps * 2 * kLoads;
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
      const int row =
          min(first_row_of<kGeometry>(warp) + 16 * r + lane % 16, layout.weight_rows - 1);
      weights_[r] = box_offset(layout.weight_rows, row, first_piece + lane / 16);
    }
#pragma unroll
    for (int t = 0; t < kGeometry.token_tiles; ++t) {
      const int row = min(8 * t + lane % 8, layout.input_rows - 1);
      inputs_[t] = layout.input_offset +
                   box_offset(layout.input_rows, row, first_piece * F::kSteps + lane / 8);
    }
  }

  __device__ __forceinline__ void read_weights(std::uint32_t (&packed)[kGeometry.row_tiles][4],
                                               SharedAddress stage, int load) const {
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
      load_matrices(packed[r], stage + moved(weights_[r], layout_.weight_rows, 2 * load));
    }
  }

  /// The inputs of `step` and the one after it.
  __device__ __forceinline__ void read_inputs(std::uint32_t (&x)[kGeometry.token_tiles][4],
                                              SharedAddress stage, int step) const {
#pragma unroll
    for (int t = 0; t < kGeometry.token_tiles; ++t) {
      load_matrices(x[t], stage + moved(inputs_[t], layout_.input_rows, 2 * step));
    }
  }

  [[nodiscard]] __device__ __forceinline__ SharedAddress inputs(SharedAddress stage) const {
    return stage + layout_.input_offset;
  }

 private:
  /// `offset`, some `pieces` further along its row.
  __device__ __forceinline__ static int moved(int offset, int rows, int pieces) {
    return (offset ^ pieces % 8 * 16) + pieces / 8 * rows * 128;
  }

  const StageLayout& layout_;
  int weights_[kGeometry.row_tiles];
  int inputs_[kGeometry.token_tiles];
};

/// Leaves `of_group` zero.
template <WeightFormat F, int kTiles>
__device__ __forceinline__ void move_scaled(float (&sums)[kTiles][4], float (&of_group)[kTiles][4],
                                            const F& format) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    sums[i / 4][i % 4] += of_group[i / 4][i % 4] * format.group_scale(i % 4 / 2);
    of_group[i / 4][i % 4] = 0.0F;
  }
}

/// With few tokens, it is cheaper to scale each group's sums than its weights.
template <WeightFormat F, Geometry kGeometry, class Groups>
__device__ __forceinline__ void multiply_by_warp(Sums<kGeometry, typename F::Operand>& sums,
                                                 SharedAddress stage,
                                                 const StageReader<F, kGeometry>& reader,
                                                 F (&formats)[kGeometry.row_tiles],
                                                 const Groups& groups) {
  constexpr bool kScalesSums = kMayScaleSums<F> && kGeometry.token_tiles <= 2;
  Sums<kGeometry, typename F::Operand> of_group = {};
  auto& running = kScalesSums || kHasInputGroups<F> ? of_group : sums;
  std::uint32_t x[kGeometry.token_tiles][4];
  std::uint32_t packed[kGeometry.row_tiles][4];
#pragma unroll
  for (int step = 0; step < StageReader<F, kGeometry>::kLoads * F::kSteps; ++step) {
    if (step % 2 == 0) reader.read_inputs(x, stage, step);
    if (step % F::kSteps == 0) reader.read_weights(packed, stage, step / F::kSteps);
    groups.update(formats, step);
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r) {
      std::uint32_t a[4];
      if constexpr (kScalesSums) {
        formats[r].codes.fragment(a, packed[r], step % F::kSteps);
      } else {
        formats[r].fragment(a, packed[r], step % F::kSteps);
      }
#pragma unroll
      for (int t = 0; t < kGeometry.token_tiles; ++t) {
        mma<typename F::Operand>(running[r][t], a, x[t][step % 2 * 2], x[t][step % 2 * 2 + 1]);
      }
      if constexpr (kScalesSums) {
        if ((step + 1) % Groups::kSteps == 0) move_scaled(sums[r], of_group[r], formats[r]);
      }
    }
  }
  if constexpr (kHasInputGroups<F>) {
#pragma unroll
    for (int r = 0; r < kGeometry.row_tiles; ++r)
      groups.add_scaled(sums[r], of_group[r], formats[r]);
  }
}

/// Where all warps share x, `wgmma` multiplies while they convert the next weights.
template <WeightFormat F, Geometry kGeometry, class Groups>
__device__ __forceinline__ void multiply_by_warpgroup(Sums<kGeometry, typename F::Operand>& sums,
                                                      SharedAddress stage,
                                                      const StageReader<F, kGeometry>& reader,
                                                      F (&formats)[kGeometry.row_tiles],
                                                      const Groups& groups) {
  using Operand = typename F::Operand;
  constexpr bool kPromotes = std::is_same_v<Operand, E4M3>;
  constexpr int kLoads = StageReader<F, kGeometry>::kLoads;
  constexpr int kTiles = kGeometry.row_tiles;
  constexpr int kAtOnce = F::kSteps == 1 ? 1 : 2;
  const std::uint32_t inputs = box_descriptor(reader.inputs(stage));
  Sums<kGeometry, Operand> of_stage = {};
  auto& running = kPromotes ? of_stage : sums;
  std::uint32_t packed[kLoads][kTiles][4];
  reader.read_weights(packed[0], stage, 0);
#pragma unroll
  for (int first = 0; first < kLoads * F::kSteps; first += kAtOnce) {
    const int load = first / F::kSteps;
    if (first % F::kSteps == 0 && load + 1 < kLoads) {
      reader.read_weights(packed[load + 1], stage, load + 1);
    }
    groups.update(formats, first);
    std::uint32_t a[kAtOnce * kTiles][4];
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      formats[i % kTiles].fragment(a[i], packed[load][i % kTiles],
                                   (first + i / kTiles) % F::kSteps);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kAtOnce * kTiles; ++i) {
      const int step = first + i / kTiles;
      const std::uint32_t x = inputs + box_offset(kGeometry.tokens(), 0, 2 * step) / 16;
      wgmma<Operand>(running[i % kTiles], a[i], x, step > 0 || !kPromotes);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
#pragma unroll
  for (int r = 0; r < kTiles; ++r) {
    pin(running[r]);
    if constexpr (kHasInputGroups<F>) {
      groups.add_scaled(sums[r], of_stage[r], formats[r]);
    } else if constexpr (kPromotes) {
      add_to(sums[r], of_stage[r]);
    }
  }
}

/// Keeps the last stage, and returns it.
template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ SharedAddress multiply(Sums<kGeometry, typename F::Operand>& sums,
                                                  Ring& ring, const StreamParams& params,
                                                  const StageLayout& layout, StageRange stages,
                                                  int warp, F (&formats)[kGeometry.row_tiles]) {
  const StageReader<F, kGeometry> reader(layout, warp);
  const int first_row = first_row_of<kGeometry>(warp) + lane_index() / 4;
  return with_reading<F>(params.problem.weight, [&]<class Reading>(Reading) {
    for (int index = stages.begin;;) {
      const SharedAddress stage = ring.wait_until_full();
      const StageGroups<kGeometry, Reading> groups{
          params.tables, stage + layout.table_offset + 16 * first_row,
          (index * kGeometry.k_warps + warp % kGeometry.k_warps) * kWarpInputs<F, kGeometry>,
          stage + layout.input_scale_offset + warp % kGeometry.k_warps * kGroupScaleBytes +
              lane_index() % 4 * 16};
      if constexpr (kHasWgmma && kGeometry.k_warps == 1) {
        fence_async_proxy();
        multiply_by_warpgroup(sums, stage, reader, formats, groups);
      } else {
        multiply_by_warp(sums, stage, reader, formats, groups);
      }
      if (++index == stages.end) return stage;
      ring.release();
      ring.advance();
    }
  });
}

/// A tile's sums, moved into the ring stage that the mainloop kept. That turns fragments into runs
/// of neighbouring rows, and lets any thread add up, in order, the warps that split K.
template <Geometry kGeometry>
class StagedSums {
  static constexpr int kPitch = kGeometry.sums_pitch();
  static constexpr int kWarpFloats = kGeometry.tokens() * kPitch;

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

}  // namespace linfuse::cuda::stream
