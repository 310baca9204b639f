// The warps that multiply, and what they do with their sums.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/formats/dense.cuh"
#include "cuda/formats/w8a8.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/stream/mainloop.cuh"

namespace linfuse::cuda::stream {

/// Calls `visit(token, index)` for this thread's share of `tokens` by `kWidth` values, 4 at a time.
template <int kWidth, int kUnroll = 1, class Visit>
__device__ __forceinline__ void for_each_quad(int tokens, const Visit& visit) {
  constexpr int kQuads = kWidth / 4;
  constexpr int kAtOnce = kMathThreads / kQuads;
  if (kMathThreads % kQuads != 0 && threadIdx.x >= kAtOnce * kQuads) return;
#pragma unroll kUnroll
  for (int token = threadIdx.x / kQuads; token < tokens; token += kAtOnce) {
    visit(token, threadIdx.x % kQuads * 4);
  }
}

template <Geometry kGeometry>
__device__ __forceinline__ void write_products(const StreamParams& params, const BaseTile& tile,
                                               const StagedSums<kGeometry>& sums) {
  const Rows products = params.products.split(tile.split);
  const int index = threadIdx.x % (kGeometry.rows() / 4) * 4;
  if (!tile.rows.exists(index)) return;
  const int row = tile.rows.row(index);
  const int count = tile.rows.columns_from(index);
  const int spread = params.tiles.paired && params.problem.gate == Gate::kInterleaved ? 2 : 1;
  float* const first = static_cast<float*>(products.data) + row;
  if (count >= 4 && spread == 1 && row % 4 == 0) {
    for_each_quad<kGeometry.rows(), 4>(params.problem.tokens, [&](int token, int /*index*/) {
      sums.total(token, index).store(first + token * products.stride);
    });
    return;
  }
  for_each_quad<kGeometry.rows()>(params.problem.tokens, [&](int token, int /*index*/) {
    const Float4 values = sums.total(token, index);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) first[token * products.stride + spread * i] = values[i];
    }
  });
}

/// Whether the finish kernel has nothing to add.
__device__ __forceinline__ bool ends_call(const StreamParams& params, const Header& header) {
  if (params.products.data == nullptr) return true;
  if (!params.products.only_for_adapters()) return false;
  Barrier(header.routed).wait(0);
  return header.routing.all_base;
}

template <bool kGated, Geometry kGeometry>
__device__ __forceinline__ void write_output(const Problem& problem, const TileRows& rows,
                                             const StagedSums<kGeometry>& sums) {
  for_each_quad<kGeometry.rows() / (kGated ? 2 : 1)>(problem.tokens, [&](int token, int offset) {
    const int index = kGated ? offset / 8 * 16 + offset % 8 : offset;
    if (!rows.exists(index)) return;
    Float4 values = activate(problem.activation, sums.total(token, index));
    if (kGated) values = combine(values, sums.total(token, index + 8));
    add_residual_and_store(problem, token, rows.column(index), rows.columns_from(index), values);
  });
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void compute_tile(const StreamParams& params, const Header& header,
                                             const BaseTile& tile, Ring& ring, int warp) {
  const Problem& problem = params.problem;
  // Of rows g and g + 8 of each row tile. The scales, read after all zero points, arrive during the
  // mainloop.
  const int first_index = opaque(first_row_of<kGeometry>(warp) + lane_index() / 4);
  const auto row = [&](int i) { return tile.rows.row(first_index + 8 * i); };
  if (problem.weight.unsettled) wait_for_predecessor();
  F formats[kGeometry.row_tiles];
#pragma unroll
  for (int r = 0; r < kGeometry.row_tiles; ++r) {
    formats[r] = F::for_rows(problem.weight, row(2 * r), row(2 * r + 1));
  }
  float scale[2 * kGeometry.row_tiles];
#pragma unroll
  for (int i = 0; i < 2 * kGeometry.row_tiles; ++i) scale[i] = F::scale(problem.weight, row(i));
  wait_for_predecessor();
  float bias[2 * kGeometry.row_tiles] = {};
  if (tile.split == 0 && problem.bias.data != nullptr && warp % kGeometry.k_warps == 0) {
    load_floats(bias, problem.bias, row);
  }
  float token_scales[kGeometry.token_tiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kGeometry.token_tiles; ++i) {
    const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    token_scales[i / 2][i % 2] =
        kIsEightBit<F> && !kIsGrouped<F> ? token_scale(problem, token) : 1.0F;
  }

  Sums<kGeometry, typename F::Operand> products = {};
  const SharedAddress stage = multiply<F, kGeometry>(products, ring, params, params.shared.tile,
                                                     tile.stages, warp, formats);
  Sums<kGeometry> sums;
#pragma unroll
  for (int r = 0; r < kGeometry.row_tiles; ++r) {
#pragma unroll
    for (int i = 0; i < 4 * kGeometry.token_tiles; ++i) {
      const float sum = static_cast<float>(products[r][i / 4][i % 4]) * token_scales[i / 4][i % 2];
      const int own = 2 * r + i % 4 / 2;
      sums[r][i / 4][i % 4] = sum * (scale[own] * F::kUnit) + bias[own];
    }
  }
  // Keeping `warp` through the mainloop would take a register.
  const StagedSums<kGeometry> staged(sums, stage, threadIdx.x / 32);
  if (!ends_call(params, header)) {
    write_products(params, tile, staged);
  } else if (problem.gated()) {
    write_output<true>(problem, tile.rows, staged);
  } else {
    write_output<false>(problem, tile.rows, staged);
  }
}

/// Ranks past the adapter's own are written as zeros, up to a whole unit.
template <class T>
__device__ __forceinline__ void compute_item(const StreamParams& params, const ShrinkItem& item,
                                             Ring& ring, int warp) {
  Dense<T> formats[1] = {};
  Sums<kShrink> sums = {};
  const SharedAddress stage = multiply<Dense<T>, kShrink>(sums, ring, params, params.shared.item,
                                                          item.stages, warp, formats);
  const StagedSums<kShrink> staged(sums, stage, warp);
  const int ranks = item.segment.slices[item.slice].rank - item.first_rank;
  for_each_quad<lora::kUnitRanks>(item.segment.count, [&](int member, int r) {
    Float4 values = staged.total(member, r);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = r + i < ranks ? values[i] : 0.0F;
    const std::int64_t token = window_start() + item.segment.tokens[member];
    values.store(params.shrunk.unit(token, item.unit) + item.chunk * lora::kUnitRanks + r);
  });
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void multiply_all(const StreamParams& params, const Header& header,
                                             Ring ring, int warp) {
  const auto release_kept_stage = [&] {
    fence_async_proxy();  // TMA may be the next to write where the sums were
    ring.release();
    ring.advance();
  };
  for_each_tile<kGeometry>(params, [&](const BaseTile& tile) {
    compute_tile<F, kGeometry>(params, header, tile, ring, warp);
    release_kept_stage();
  });
  if (!params.problem.has_adapters()) return;
  for_each_item(params, header, [&](const ShrinkItem& item) {
    compute_item<typename F::Element>(params, item, ring, warp);
    release_kept_stage();
  });
}

}  // namespace linfuse::cuda::stream
