// The mma kernel. A block takes one tile, or one split of its K, and all four warps do each step:
//
//   1. Find the tile's expert and pairs, and where their rows of W and x lie.
//   2. Copy and multiply, with one barrier a stage.
//   3. Scale the sums into shared memory. Wait for the shrink (PDL), which ran beside step 2.
//   4. Group the pairs by adapter, and expand.
//   5. Apply the epilogue, or leave the sums to the finish kernel.
#pragma once

#include "cuda/formats/w8a8.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/sm80/expand.cuh"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/output.cuh"

namespace linfuse::cuda::sm80 {

template <WeightFormat F, int kTokens>
class Block {
  using Loop = Mainloop<F, kTokens>;
  static constexpr Geometry kGeometry = kGeometryOf<F, kTokens>;
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kRowTiles = kGeometry.row_tiles();
  static constexpr int kPitch = kGeometry.sums_pitch();

 public:
  __device__ __forceinline__ Block(const Params& params, Header& header, TokenTile tile,
                                   int row_tile)
      : params_(params),
        problem_(params.problem),
        header_(header),
        sums_(reinterpret_cast<float*>(&header + 1)),
        segments_(*reinterpret_cast<Segments*>(sums_ + kTokens * kPitch)),
        tile_(tile),
        rows_(params.problem, row_tile) {}

  __device__ __forceinline__ void run() const {
    find_rows();
    multiply();
    PairAdapter own;
    if (threadIdx.x < tile_.count)
      own = PairAdapter::of(params_, header_.pairs[threadIdx.x], tile_.expert);
    // Its first barrier also has all wait for the sums.
    const int segment_count =
        find_segments(segments_, blockIdx.y == 0 ? own : PairAdapter{}, tile_.count);
    if (segment_count > 0) {
      Expand<typename F::Element, kRows>(params_, header_, segments_, rows_, sums_, kPitch)
          .run(segment_count);
      __syncthreads();  // all wait for every warp's adapters
    }
    write();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::int64_t weight_row(int place) const {
    return tile_.expert * problem_.n + rows_[place];
  }

  __device__ __forceinline__ void find_rows() const {
    header_.weights[threadIdx.x] = problem_.weight.row(weight_row(threadIdx.x % kRows));
    const int pair =
        pair_of(params_.routing, tile_, min(static_cast<int>(threadIdx.x), tile_.count - 1));
    header_.pairs[threadIdx.x] = pair;
    header_.inputs[threadIdx.x] = problem_.base.values.row(pair / params_.pairs_per_base_input);
    __syncthreads();  // all wait for the header
  }

  __device__ __forceinline__ void multiply() const {
    const int first_place = Loop::first_place();
    F formats[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      formats[r] = F::for_rows(problem_.weight, weight_row(first_place + 16 * r),
                               weight_row(first_place + 16 * r + 8));
    }
    typename Loop::Sums sums = {};
    Loop(params_, header_, tile_.count, weight_row(threadIdx.x % kRows)).run(sums, formats);
    wait_for_predecessor();

    float scales[2 * kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      scales[i] = F::scale(problem_.weight, weight_row(first_place + 8 * i)) * F::kUnit;
    }
#pragma unroll
    for (int column = 0; column < kTokens / 4; ++column) {
      const int token = column / 2 * 8 + lane_index() % 4 * 2 + column % 2;
      float of_token = 1.0F;
      if constexpr (kIsEightBit<F> && !kIsGrouped<F>) {
        of_token = token_scale(problem_, header_.pairs[token] / params_.pairs_per_base_input);
      }
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const auto sum = static_cast<float>(sums[i / 2][column / 2][i % 2 * 2 + column % 2]);
        sums_[token * kPitch + first_place + 8 * i] = sum * of_token * scales[i];
      }
    }
  }

  /// A thread keeps to four columns.
  __device__ __forceinline__ void write() const {
    const int quads = rows_.columns() / 4;
    const int place = threadIdx.x % quads * 4;
    const int column = rows_.first_column() + place;
    if (column >= problem_.columns()) return;
    const OutputColumns output(problem_, tile_.expert, column);
    const Partials& partials = params_.partials;
#pragma unroll 1
    for (int token = threadIdx.x / quads; token < tile_.count; token += kThreads / quads) {
      const float* own = sums_ + token * kPitch + place;
      Float4 sums[2] = {Float4::at(own), problem_.gated() ? Float4::at(own + kRows / 2) : Float4{}};
      const int pair = header_.pairs[token];
      if (partials.splits == 1) {
        output.write(pair, {segments_.slots[token], segments_.flags[token]}, sums);
      } else {
        sums[0].store(partials.at(blockIdx.y, pair, 0, column));
        if (problem_.gated()) sums[1].store(partials.at(blockIdx.y, pair, 1, column));
      }
    }
  }

  const Params& params_;
  const Problem& problem_;
  Header& header_;
  float* sums_;
  Segments& segments_;
  TokenTile tile_;
  TileRows<kRows> rows_;
};

template <WeightFormat F, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == 8 ? 4 : 2)
    mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  if (!params.follows_shrink) wait_for_predecessor();
  release_successor();
  const int in_band = blockIdx.x % (params.band * params.row_tiles);
  const int band = blockIdx.x / (params.band * params.row_tiles);
  const TokenTile tile = tile_at(params.routing, band * params.band + in_band % params.band);
  if (tile.count > 0) {
    Block<F, kTokens>(params, *reinterpret_cast<Header*>(memory), tile, in_band / params.band)
        .run();
  } else if (blockIdx.x == 0) {
    wait_for_predecessor();  // the next launch takes this one's end for the shrink's too
  }
}

template <WeightFormat F, int kIndex = 0>
void launch_as(const Params& params, dim3 grid, Stream stream) {
  constexpr int kTokens = kTileTokens[kIndex];
  if constexpr (kTokens < most_tile_tokens(std::is_same_v<typename F::Operand, E4M3>)) {
    if (params.routing.tile_tokens > kTokens) return launch_as<F, kIndex + 1>(params, grid, stream);
  }
  constexpr int kSharedBytes = kGeometryOf<F, kTokens>.shared_bytes();
  static_assert(kSharedBytes <= kMaxSharedBytes);
  launch(mma_kernel<F, kTokens>, {grid, kThreads, kSharedBytes, true}, params, stream);
}

}  // namespace linfuse::cuda::sm80
