// The mma kernel. A block takes one tile of tokens through a run of tiles of rows, or through one
// split of a tile's K. All four warps do each step:
//
//   1. Find the tile's expert and pairs. Start copying W, wait for x (PDL, or the go signal), and
//      start copying that.
//   2. Group the pairs by adapter.
//   3. Copy and multiply, with one barrier a stage.
//   4. Scale the sums into shared memory. Wait for the shrink (PDL), which ran beside step 3.
//   5. Expand. Apply the epilogue, or leave the sums to the finish kernel. Go on from step 3.
#pragma once

#include "cuda/common/go_signal.cuh"
#include "cuda/formats/w8a8.cuh"
#include "cuda/sm80/expand.cuh"
#include "cuda/sm80/mainloop.cuh"
#include "cuda/sm80/output.cuh"

namespace linfuse::cuda::sm80 {

/// The next launch starts only after this, and so may read all but what this one writes. Returns
/// whether the launch before is known to have ended.
__device__ __forceinline__ bool wait_for_inputs(const Params& params) {
  bool has_ended = true;
  if (params.problem.has_adapters()) {
    // All wait for the one that watches.
    has_ended = __syncthreads_or(threadIdx.x == 0 && wait_for(params.go)) != 0;
  }
  if (has_ended) wait_for_predecessor();
  release_successor();
  return has_ended;
}

template <WeightFormat F, int kShape>
class Block {
  using Loop = Mainloop<F, kShape>;
  static constexpr Geometry kGeometry = kGeometryOf<F, kShape>;
  static constexpr int kTokens = kGeometry.shape.tokens;
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kRowTiles = kGeometry.shape.row_tiles;
  static constexpr int kPitch = kGeometry.sums_pitch();
  static constexpr int kInputBytes = kGeometry.input_bytes();
  static constexpr bool kTakesRuns = kGeometry.takes_runs();
  using Rows = TileRows<kRows>;
  /// Wider tiles have more segments, and more registers once their sums are written.
  using Expander = Expand<typename F::Element, kRows, kTokens >= 64 ? 3 : 1>;

 public:
  __device__ __forceinline__ Block(const Params& params, Header& header, TokenTile tokens, int run)
      : params_(params), problem_(params.problem), header_(header) {
    const int stages = ceil_div<unsigned>(params.input_row_bytes, kInputBytes);
    const int each = ceil_div<unsigned>(stages, gridDim.y);
    const int first_stage = blockIdx.y * each;
    work_ = {tokens, run * params.run_tiles, min((run + 1) * params.run_tiles, params.row_tiles),
             first_stage, min(first_stage + each, stages)};
  }

  __device__ __forceinline__ void run(const OwnToken& own, bool has_waited, bool is_shrunk) const {
    Loader<F, kShape> loader(params_, header_, work_);
    loader.start([&] {
      if (threadIdx.x < kTokens) {
        const int pair = max(own.member.pair, 0);
        header_.segments.pairs[threadIdx.x] = pair;
        header_.inputs[threadIdx.x] = problem_.base.values.row(pair / params_.pairs_per_base_input);
      }
      if (!has_waited) is_shrunk = wait_for_inputs(params_);
      __syncthreads();  // all wait for the header
    });
    const bool expands = problem_.has_adapters();
    const Expander expand(params_, header_,
                          PairAdapter::of(params_, expands ? own.slot(params_) : -1),
                          work_.tokens.count);

    typename Loader<F, kShape>::Place place(params_, header_, work_);
    int tile = work_.first_tile;
#pragma unroll 1
    do {
      const Rows rows(problem_, tile);
      typename Expander::Held held;
      if (kTokens == 8) held = expand.fetch(rows, is_shrunk);
      float* sums = multiply(rows, loader, place);
      if (!expand.empty()) {
        wait_for_predecessor();
        is_shrunk = true;
        expand.add(rows, held, sums, kPitch);
        __syncthreads();  // all wait for every warp's adapters
      }
      write(rows, sums);
    } while (kTakesRuns && ++tile < work_.end_tile);
  }

 private:
  /// Returns where the scaled sums lie.
  __device__ __forceinline__ float* multiply(const Rows& rows, Loader<F, kShape>& loader,
                                             typename Loader<F, kShape>::Place& place) const {
    const int first_place = Loop::first_place();
    const auto row = [&](int i) {
      return rows.of_expert(work_.tokens.expert, first_place + 8 * i);
    };
    F formats[kRowTiles];
    float scales[2 * kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      formats[r] = F::for_rows(problem_.weight, row(2 * r), row(2 * r + 1));
    }
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) scales[i] = F::scale(problem_.weight, row(i));

    const Loop loop(params_, work_.tokens.count);
    typename Loop::Sums sums = {};
    SharedAddress stage = 0;
#pragma unroll 1
    do {
      loader.turn();
      loop.multiply(sums, formats, place);
      stage = place.stage();
      place.advance();
    } while (!place.starts_tile());

    auto* scaled = kTakesRuns ? static_cast<float*>(__cvta_shared_to_generic(stage))
                              : reinterpret_cast<float*>(&header_ + 1);
    __syncthreads();  // all wait for the last stage's readers
#pragma unroll
    for (int column = 0; column < kTokens / 4; ++column) {
      const int token = column / 2 * 8 + lane_index() % 4 * 2 + column % 2;
      float of_token = F::kUnit;
      if constexpr (kIsEightBit<F> && !kIsGrouped<F>) {
        const int pair = header_.segments.pairs[token < work_.tokens.count ? token : 0];
        of_token = token_scale(problem_, pair / params_.pairs_per_base_input);
      }
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const auto sum = static_cast<float>(sums[i / 2][column / 2][i % 2 * 2 + column % 2]);
        scaled[token * kPitch + first_place + 8 * i] =
            kIsEightBit<F> ? sum * of_token * scales[i] : sum * (of_token * scales[i]);
      }
    }
    __syncthreads();  // all wait for the sums
    return scaled;
  }

  /// A thread keeps to four columns.
  __device__ __forceinline__ void write(const Rows& rows, const float* scaled) const {
    const int shift = std::countr_zero(kRows / 4U) - (problem_.gated() ? 1 : 0);
    const int place = (threadIdx.x & ((1 << shift) - 1)) * 4;
    const int column = rows.first_column() + place;
    const int first_token = threadIdx.x >> shift;
    if (column >= problem_.columns() || first_token >= work_.tokens.count) return;
    const OutputColumns output(problem_, work_.tokens.expert, column);
    const Partials& partials = params_.partials;
    const Segments& segments = header_.segments;
#pragma unroll 1
    for (int token = first_token; token < work_.tokens.count; token += kThreads >> shift) {
      const float* own = scaled + token * kPitch + place;
      Float4 sums[2] = {Float4::at(own), problem_.gated() ? Float4::at(own + kRows / 2) : Float4{}};
      const int pair = segments.pairs[token];
      if (partials.splits == 1) {
        output.write(pair, {segments.slots[token], segments.flags[token]}, sums);
      } else {
        sums[0].store(partials.at(blockIdx.y, pair, 0, column));
        if (problem_.gated()) sums[1].store(partials.at(blockIdx.y, pair, 1, column));
      }
    }
  }

  const Params& params_;
  const Problem& problem_;
  Header& header_;
  Work work_;
};

template <WeightFormat F, int kShape, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  const bool starts_early =
      params.settled || (params.pairs.expert_ids.data == nullptr && params.problem.weight.owned());
  const bool is_first = (blockIdx.x | blockIdx.y) == 0;
  const bool is_shrunk = !starts_early && wait_for_inputs(params);
  const unsigned band_blocks = params.band * params.runs();
  const unsigned in_band = blockIdx.x % band_blocks;
  const OwnToken own(params.pairs, blockIdx.x / band_blocks * params.band + in_band % params.band);
  if (own.tile.count > 0) {
    Block<F, kShape>(params, *reinterpret_cast<Header*>(memory), own.tile, in_band / params.band)
        .run(own, !starts_early, is_shrunk);
  }
  if (is_first) {
    wait_for_predecessor();  // the next launch takes this one's end for the shrink's too
    lower(params.go);
  }
}

template <WeightFormat F, int kShape = 0>
void launch_as(const Params& params, const LaunchShape& shape, Stream stream) {
  constexpr Shape kOwn = kShapes[kShape];
  if constexpr (kOwn.tokens < most_tile_tokens(std::is_same_v<typename F::Operand, E4M3>)) {
    if (params.shape > kShape) return launch_as<F, kShape + 1>(params, shape, stream);
  }
  constexpr Geometry kGeometry = kGeometryOf<F, kShape>;
  static_assert(kGeometry.shared_bytes(kMinStages, kGeometry.most_window_bytes()) <=
                kMaxSharedBytes);
  launch(mma_kernel<F, kShape, kGeometry.blocks()>, shape, params, stream);
}

}  // namespace linfuse::cuda::sm80
