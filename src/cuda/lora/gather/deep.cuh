// Few outputs of many inputs, as in a shrink. A block has one token and a few rows of its factor,
// and its threads split the inputs. Where 16 tokens share a factor, the first one's block takes
// them all on the tensor cores.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/lora/gather/chunk.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::gathered {

inline constexpr int kDeepWarps = 8;
inline constexpr int kDeepThreads = 32 * kDeepWarps;
inline constexpr int kMmaTokens = 16;
inline constexpr int kMmaRows = 8;

/// Each warp's sums, as [token][row].
using WarpSums = float[kDeepWarps][kMmaTokens * kMmaRows];

template <class Source>
struct DeepParams {
  Product product;
  unsigned row_blocks;
  bool packs_x;  ///< x has the factors' type, and rows aligned to 16 bytes
  Source source;
};

__device__ __forceinline__ Line input_line(const Product& product, const Factor& factor,
                                           std::int64_t token) {
  return {product.x.row(token), 1, factor.inputs, product.x.dtype};
}

template <int kRows, class Chunk>
__device__ __forceinline__ void sum_one_token(const Product& product, const Factor& factor,
                                              std::int64_t token, std::int64_t first_row,
                                              float* warp_sums) {
  constexpr int kInFlight = Chunk::kPacked && kRows < kMmaRows ? 2 : 1;
  constexpr int kStep = kDeepThreads * kChunk;
  const Line x = input_line(product, factor, token);
  float sums[kRows] = {};
  for (std::int64_t k = threadIdx.x * kChunk; k < factor.inputs; k += kInFlight * kStep) {
    Chunk inputs[kInFlight];
    Chunk weights[kInFlight][kRows];
#pragma unroll
    for (int c = 0; c < kInFlight; ++c) {
      inputs[c] = Chunk::at(x, k + c * kStep);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        weights[c][r] = Chunk::at(line_of(factor, product.dtype, first_row + r), k + c * kStep);
      }
    }
#pragma unroll
    for (int c = 0; c < kInFlight; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[r] += inputs[c][i] * weights[c][r][i];
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float sum = warp_sum(sums[r]);
    if (lane_index() == 0) warp_sums[r] = sum;
  }
}

/// A product may take its inputs in any order that both operands share, so each lane's chunk goes
/// from memory straight into two fragments.
template <class Chunk>
__device__ __forceinline__ void sum_tile(const Product& product, const Factor& factor,
                                         std::int64_t first_token, std::int64_t first_row,
                                         float* warp_sums) {
  constexpr int kInFlight = 4;
  constexpr int kWarpInputs = kInFlight * 4 * kChunk;
  const int group = lane_index() / 4;
  const int part = lane_index() % 4;
  const Line upper = input_line(product, factor, first_token + group);
  const Line lower = input_line(product, factor, first_token + group + 8);
  const Line row = line_of(factor, product.dtype, first_row + group);
  float sums[4] = {};
  for (std::int64_t k = warp_index() * kWarpInputs; k < factor.inputs;
       k += kDeepWarps * kWarpInputs) {
    uint4 u[kInFlight], l[kInFlight], w[kInFlight];
#pragma unroll
    for (int c = 0; c < kInFlight; ++c) {
      const std::int64_t mine = k + (4 * c + part) * kChunk;
      u[c] = Chunk::at(upper, mine).bits;
      l[c] = Chunk::at(lower, mine).bits;
      w[c] = Chunk::at(row, mine).bits;
    }
#pragma unroll
    for (int c = 0; c < kInFlight; ++c) {
      mma<typename Chunk::Element>(sums, {u[c].x, l[c].x, u[c].y, l[c].y}, w[c].x, w[c].y);
      mma<typename Chunk::Element>(sums, {u[c].z, l[c].z, u[c].w, l[c].w}, w[c].z, w[c].w);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    warp_sums[(group + i / 2 * 8) * kMmaRows + 2 * part + i % 2] = sums[i];
}

template <class Source>
__device__ __forceinline__ bool tile_shares(const Source& source, std::int64_t key,
                                            std::int64_t token, std::int64_t tokens) {
  const std::int64_t other = token - token % kMmaTokens + lane_index() % kMmaTokens;
  return __all_sync(kAllLanes, other < tokens && source.key(other) == key);
}

/// Adds the warps' sums in order.
template <int kRows>
__device__ __forceinline__ void finish_deep(const Product& product, const Factor& factor,
                                            const WarpSums& warp_sums, std::int64_t first_token,
                                            int tokens, std::int64_t first_row) {
  __syncthreads();  // the threads that store wait for every warp's sums
  const std::int64_t token = first_token + threadIdx.x / kRows;
  const std::int64_t row = first_row + threadIdx.x % kRows;
  if (threadIdx.x >= tokens * kRows || row >= factor.outputs) return;
  float sum = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kDeepWarps; ++warp) sum += warp_sums[warp][threadIdx.x];
  const float before = product.accumulates ? product.out.load(token, row) : 0.0F;
  product.out.store(token, row, factor.scale * sum + before);
}

template <class Source, int kRows>
__global__ __launch_bounds__(kDeepThreads, 2) void deep_kernel(
    const __grid_constant__ DeepParams<Source> params) {
  extern __shared__ __align__(16) float shared[];
  auto& warp_sums = *reinterpret_cast<WarpSums*>(shared);
  const Product& product = params.product;
  const std::int64_t token = blockIdx.x / params.row_blocks;
  const std::int64_t first_row = std::int64_t{blockIdx.x % params.row_blocks} * kRows;
  wait_for_predecessor();
  release_successor();

  const std::int64_t key = params.source.key(token);
  const bool in_tile = kRows == kMmaRows && tile_shares(params.source, key, token, product.tokens);
  const Factor factor = params.source.at(key);
  if (first_row >= factor.outputs) return;
  with_chunk(factor, product.dtype, params.packs_x, [&]<class Chunk>(Chunk) {
    float* const mine = warp_sums[warp_index()];
    if constexpr (Chunk::kPacked && kRows == kMmaRows) {
      if (in_tile) {
        if (token % kMmaTokens != 0) return;
        sum_tile<Chunk>(product, factor, token, first_row, mine);
        finish_deep<kRows>(product, factor, warp_sums, token, kMmaTokens, first_row);
        return;
      }
    }
    constexpr int kRowsAtOnce =
        Chunk::kPacked ? kRows : 2;  // a loose chunk takes twice the registers
#pragma unroll 1
    for (int r = 0; r < kRows; r += kRowsAtOnce) {
      sum_one_token<kRowsAtOnce, Chunk>(product, factor, token, first_row + r, mine + r);
    }
    finish_deep<kRows>(product, factor, warp_sums, token, 1, first_row);
  });
}

}  // namespace linfuse::cuda::gathered
