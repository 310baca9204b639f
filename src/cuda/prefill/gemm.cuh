// The wgmma kernel: one warpgroup loads, and each of the others multiplies 64 rows of W by all the
// tokens of a tile.
#pragma once

#include "core/epilogue.h"
#include "cuda/formats/formats.cuh"
#include "cuda/prefill/adjust.cuh"
#include "cuda/prefill/loader.cuh"
#include "cuda/prefill/output.cuh"

namespace linfuse::cuda::prefill {

/// What a math thread needs to know of its two rows of W.
template <WeightFormat F>
struct ThreadRows {
  F format;
  float scales[2];
  float biases[2] = {};
  /// That of the row whose address this lane gives to `ldmatrix`.
  int place;

  __device__ __forceinline__ ThreadRows(const GemmParams& params, const Tile& tile, int warp)
      : place(place_of(params, warp, lane_index() % 16)) {
    const Problem& problem = params.problem;
    int rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = min(tile.row(place_of(params, warp, lane_index() / 4 + 8 * half)),
                       static_cast<int>(problem.n) - 1);
      if (tile.first_stage == 0) biases[half] = bias_of(problem, rows[half]);
    }
    format = F::for_rows(problem.weight, rows[0], rows[1]);
    scales[0] = F::scale(problem.weight, rows[0]);
    scales[1] = F::scale(problem.weight, rows[1]);
  }
};

/// A tile's sums before the activation. Returns whether they lack some adapter's gain or bias.
template <WeightFormat F, int kTokens>
__device__ __forceinline__ bool multiply_tile(Sums<kTokens>& sums, const GemmParams& params,
                                              const Tile& tile, Stages& stages,
                                              const ThreadRows<F>& rows) {
  Mainloop<F, kTokens> mainloop(params, stages, sums, rows.place);
  pin(sums);
  mainloop.multiply_base(rows.format, tile.end_stage - tile.first_stage);
  pin(sums);
  // The adapters' products are not scaled, so this comes between.
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    float& sum = sums[i / 4][i % 4];
    sum = fmaf(sum, rows.scales[i / 2 % 2], rows.biases[i / 2 % 2]);
  }
  pin(sums);
  const bool adjusts =
      params.problem.has_adapters() && mainloop.multiply_adapters(params.geometry.rows());
  pin(sums);
  return adjusts;
}

template <WeightFormat F, int kMaxTokens>
__device__ __forceinline__ void multiply_all(const GemmParams& params, Header& header, int warp) {
  constexpr int kLeast = kMaxTokens == kNarrowTokens ? kMinTokens : kNarrowTokens + kTokenStep;
  Stages stages(params, header);
  Output<typename F::Element, kMaxTokens> output(params, header, warp);
  // Everything else of the caller's is touched after a stage of x has landed.
  if (params.problem.bias.data != nullptr) {
    if (params.problem.has_adapters()) {
      __threadfence();  // the shrink has waited, but L1 may hold what was there before
    } else {
      wait_for_predecessor();
    }
  }

  for (int index = cluster_index(); index < params.tiles(); index += cluster_count()) {
    const Tile tile(params, index);
    const ThreadRows<F> rows(params, tile, warp);
    Sums<kMaxTokens> sums;
    bool adjusts = false;
    with_width<kLeast, kMaxTokens>(params.geometry.tokens, [&]<int kTokens>() {
      Sums<kTokens> own = {};
      adjusts = multiply_tile<F, kTokens>(own, params, tile, stages, rows);
#pragma unroll
      for (int i = 0; i < kMaxTokens / 2; ++i)
        sums[i / 4][i % 4] = i < kTokens / 2 ? own[i / 4][i % 4] : 0.0F;
    });
    if (adjusts) adjust<kMaxTokens>(sums, params, tile, warp);
    output.write(sums, tile);
  }
  output.drain();
}

__device__ __forceinline__ void set_up(const GemmParams& params, Header& header, int warp) {
  const Geometry& geometry = params.geometry;
  // A warp sets up barriers one after another, so all share the work.
  if (elect_one()) {
    if (warp == 0) {
      prefetch_map(params.weights[0]);
      prefetch_map(params.last_x);
      prefetch_map(params.x);
      if (params.boxed_output) prefetch_map(params.out);
    } else if (warp <= geometry.groups) {
      Barrier(header.residual_landed[warp - 1]).init(1);
      Barrier(header.sums_landed[warp - 1]).init(1);
    }
    const int warp_arrivals = geometry.sharers() + (params.problem.has_adapters() ? 32 : 0);
#pragma unroll 1
    for (int stage = warp; stage < params.stages; stage += blockDim.x / 32) {
      Barrier(header.full[stage]).init(1);
      Barrier(header.empty[stage]).init(4 * geometry.groups * warp_arrivals);
    }
    fence_async_proxy();  // the copy engine counts on these barriers
  }
  if (geometry.blocks() > 1) cluster_arrive();
  __syncthreads();  // all wait for the barriers of this block
  // Blocks that split K need each other's only at the end.
  if (geometry.shared_inputs) cluster_wait();
}

struct Registers {
  /// The block size that makes the compiler give each thread its registers at launch.
  int bound;
  int loader;
  int math;
};

/// The narrow kernel starts with 96 a thread, which leaves room for the shrink, and the wide 168.
constexpr Registers registers_for(int max_tokens) {
  return max_tokens == kNarrowTokens ? Registers{640, 48, 112} : Registers{384, 72, 216};
}

template <WeightFormat F, int kMaxTokens>
__global__ void __launch_bounds__(registers_for(kMaxTokens).bound, 1)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  if constexpr (!kHasWgmma) {
    __trap();  // only sm_90a has this kernel
  } else {
    constexpr Registers kRegisters = registers_for(kMaxTokens);
    extern __shared__ __align__(1024) std::byte memory[];
    auto& header = *reinterpret_cast<Header*>(memory);
    const int warp = warp_index();
    set_up(params, header, warp);
    release_successor();
    if (warp < 4) {
      shrink_registers_to<kRegisters.loader>();
      load_all<F>(params, header, warp);
    } else {
      grow_registers_to<kRegisters.math>();
      multiply_all<F, kMaxTokens>(params, header, warp - 4);
    }
  }
}

template <class F>
void launch_gemm(const GemmParams& params, const LaunchShape& shape, Stream stream) {
  const bool narrow = params.geometry.tokens <= kNarrowTokens;
  launch(narrow ? gemm_kernel<F, kNarrowTokens> : gemm_kernel<F, kWideTokens>, shape, params,
         stream);
}

}  // namespace linfuse::cuda::prefill
