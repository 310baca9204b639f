// The wgmma kernel: a persistent GEMM, with the adapters' expand as more stages of its K loop.
//
//   warps    role                                     waits for           signals
//   0        loads W with TMA                         empty[stage]        full[stage]
//   1        loads x with TMA, watches the go signal  empty[stage]        full[stage], inputs_ready
//   2        lists the tile's adapters                inputs_ready
//   0 to 3   copy B and x · Aᵀ with cp.async          empty[stage], PDL   full[stage]
//   4 up     a warpgroup for each 64 rows of W:       full[stage]         empty[stage]
//            converts, multiplies, writes the output  sums_landed (split-K), residual_landed
//
// Named barriers: 1 joins the loaders, 2 to 5 one math warpgroup each, 6 the block at its
// start, and 7 the math warps of the transposed mainloop.
#pragma once

#include "cuda/formats/w8a8.cuh"
#include "cuda/sm90/adjust.cuh"
#include "cuda/sm90/block_scales.cuh"
#include "cuda/sm90/loader.cuh"
#include "cuda/sm90/output.cuh"
#include "cuda/sm90/transposed.cuh"

namespace linfuse::cuda::sm90 {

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
    }
    if (tile.first_stage == 0 && problem.bias.data != nullptr) {
      load_floats(biases, problem.bias,
                  [&](int half) { return tile.expert * problem.bias.stride + rows[half]; });
    }
#pragma unroll
    for (int& row : rows) row = tile.weight_row(row);
    format = F::for_rows(problem.weight, rows[0], rows[1]);
    scales[0] = F::scale(problem.weight, rows[0]);
    scales[1] = F::scale(problem.weight, rows[1]);
  }
};

/// The scales of a tile's quantised tokens. A warp spreads them over its lanes.
template <int kTokens>
class TokenScales {
 public:
  /// The mainloop has no registers to hold them, so they wait in L1.
  __device__ __forceinline__ static void prefetch(const Problem& problem, const Tile& tile) {
    if (problem.base.scales.data == nullptr || 8 * lane_index() >= kTokens) return;
    touch(token_scale_address(problem, tile.first_token + 8 * lane_index()));
  }

  __device__ __forceinline__ TokenScales(const Problem& problem, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, 32); ++i) {
      scales_[i] = token_scale(problem, tile.first_token + 32 * i + lane_index());
    }
  }

  /// That of a thread's sums [eight][odd] and [eight][odd + 2].
  [[nodiscard]] __device__ __forceinline__ float of(int eight, int odd) const {
    return __shfl_sync(kAllLanes, scales_[eight / 4], eight % 4 * 8 + lane_index() % 4 * 2 + odd);
  }

 private:
  float scales_[ceil_div(kTokens, 32)];
};

/// What a tile's sums still lack.
struct Lacks {
  bool adjustments = false;  ///< some adapter's gain or bias
  std::uint32_t spill_flags = 0;
};

/// A tile's sums before the activation.
template <WeightFormat F, int kTokens, bool kWide, class Cursor>
__device__ __forceinline__ Lacks multiply_tile(Sums<kTokens>& sums, const GemmParams& params,
                                               const Tile& tile, Stages& stages, Cursor& groups,
                                               const ThreadRows<F>& rows, int warp) {
  constexpr bool kScalesTokens = kIsEightBit<F> && !kIsGrouped<F>;
  Mainloop<F, kTokens, kWide> mainloop(params, stages, rows.place);
  if (kScalesTokens) TokenScales<kTokens>::prefetch(params.problem, tile);
  Sums<kTokens, typename F::Operand> products = {};
  pin(products);
  const int count = tile.end_stage - tile.first_stage;
  if constexpr (kWide &&
                transposes(std::is_same_v<Cursor, BlockCursor>, kTokens, kTransposedTile)) {
    TransposedMainloop<kTokens>(params, stages, warp)
        .multiply(products, rows.format, groups, count);
  } else {
    mainloop.multiply_base(products, rows.format, groups, count);
  }
  pin(products);
  const TokenScales<kTokens> token_scales(params.problem, tile);
  // The adapters' products are not scaled, so this comes between.
  const float scales[] = {rows.scales[0] * F::kUnit, rows.scales[1] * F::kUnit};
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const float of_token = kScalesTokens ? token_scales.of(i / 2, i % 2) : 1.0F;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto product = static_cast<float>(products[i / 2][2 * row + i % 2]);
      sums[i / 2][2 * row + i % 2] = fmaf(product * of_token, scales[row], rows.biases[row]);
    }
  }
  pin(sums);
  Lacks lacks;
  if (params.problem.has_adapters()) {
    // The flags arrive while the adapters are multiplied.
    if (lora::kMaySpill<typename F::Element>) lacks.spill_flags = spill_flags_of(params, tile);
    lacks.adjustments = mainloop.multiply_adapters(sums, params.geometry.rows());
  }
  pin(sums);
  return lacks;
}

template <Scheduler S, WeightFormat F, int kMaxTokens, class Cursor>
__device__ __forceinline__ void multiply_all(const GemmParams& params, Header& header, int warp) {
  constexpr bool kWide = kMaxTokens == kWideTokens;
  constexpr int kNarrowAlways =
      std::is_same_v<typename F::Operand, E4M3> ? kMaxNarrowPromoted : kNarrowTokens;
  constexpr int kLeast = kWide ? kNarrowAlways + kTokenStep : kMinTokens;
  Stages stages(params, header);
  Output<typename F::Element, kMaxTokens, staged_tokens(kWide, kHasInputGroups<F>)> output(
      params, header, warp);
  Cursor groups(params, header, warp);
  groups.prepare(S(params));
  wait_for_set_up(params.geometry);
  // Only the bias, scales and zero points are read before a stage of x has landed.
  if (params.problem.bias.data != nullptr || params.problem.weight.unsettled || kIsEightBit<F>) {
    wait_for_inputs(params, header);
  }

  for (S place(params); place.has_work(); place = place.next()) {
    const Tile tile(params, place.work());
    const ThreadRows<F> rows(params, tile, warp);
    Sums<kMaxTokens> sums;
    Lacks lacks;
    with_width<kLeast, kMaxTokens>(max(tile.tokens, params.least_tokens), [&]<int kTokens>() {
      Sums<kTokens> own;
      lacks = multiply_tile<F, kTokens, kWide>(own, params, tile, stages, groups, rows, warp);
#pragma unroll
      for (int i = 0; i < kMaxTokens / 2; ++i)
        sums[i / 4][i % 4] = i < kTokens / 2 ? own[i / 4][i % 4] : 0.0F;
    });
    groups.prepare(place.next());
    using T = typename F::Element;
    const bool spilled = lora::kMaySpill<T> && __any_sync(kAllLanes, lacks.spill_flags != 0);
    if (lacks.adjustments || spilled) adjust<T, kMaxTokens>(sums, params, tile, warp, spilled);
    output.write(sums, tile);
  }
  output.drain();
}

struct Registers {
  int at_launch;
  int loader;
  int math;

  [[nodiscard]] constexpr bool suffice_for(int warpgroups) const {
    return loader + warpgroups * math <= (warpgroups + 1) * at_launch;
  }
};

/// With two math warpgroups, the narrow kernel leaves room for the shrink. A loader keeps only what
/// the most math warpgroups leave, and fp8's need more for their second set of sums.
template <WeightFormat F>
constexpr Registers registers_for(int max_tokens) {
  constexpr bool kFp8 = std::is_same_v<typename F::Operand, E4M3>;
  if (max_tokens == kWideTokens) return kFp8 ? Registers{168, 40, 232} : Registers{168, 72, 216};
  return kFp8 ? Registers{104, 32, 128} : Registers{96, 32, 112};
}

template <WeightFormat F, int kMaxTokens, class Cursor>
__global__ void __maxnreg__(registers_for<F>(kMaxTokens).at_launch)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  constexpr Registers kRegisters = registers_for<F>(kMaxTokens);
  static_assert(kRegisters.suffice_for(
      most_warpgroups(kMaxTokens == kWideTokens, std::is_same_v<typename F::Operand, E4M3>)));
  extern __shared__ __align__(1024) std::byte memory[];
  auto& header = *reinterpret_cast<Header*>(memory);
  const int warp = warp_index();
  if (params.expert_tiles != nullptr && !finds_work<BandScheduler>(params)) return;
  set_up(params, header, warp);
  release_successor();
  if (warp < 4) {
    shrink_registers_to<kRegisters.loader>();
    load_all<BandScheduler, kMaxTokens, kHasInputGroups<F>>(params, header, warp);
  } else {
    grow_registers_to<kRegisters.math>();
    multiply_all<BandScheduler, F, kMaxTokens, Cursor>(params, header, warp - 4);
  }
}

template <class F, class Cursor>
auto kernel_for(const Geometry& geometry) {
  return geometry.wide ? gemm_kernel<F, kWideTokens, Cursor>
                       : gemm_kernel<F, kNarrowTokens, Cursor>;
}

template <class F>
void launch_as(const GemmParams& params, const LaunchShape& shape, Stream stream) {
  auto kernel = kernel_for<F, GroupCursor<F>>(params.geometry);
  if constexpr (kHasInputGroups<F>) {
    if (params.geometry.has_block_scales) kernel = kernel_for<F, BlockCursor>(params.geometry);
  }
  launch(kernel, shape, params, stream);
}

}  // namespace linfuse::cuda::sm90
