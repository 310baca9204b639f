// The stream kernel: a block takes its tiles of W, and then its items of the shrink, through one
// ring.
//
//   warps    role                                     waits for           signals
//   0 to 3   convert, multiply, write sums or output  full[stage]         empty[stage]
//   4, 5     copy W, its scales and A                 empty[stage]        full[stage]
//   6        copies x                                 PDL, empty[stage]   full[stage]
//   7        groups the tokens by adapter             PDL                 the next launch, routed
//
// All wait for `routed` before the shrink. Named barrier 1 joins the math warps. Where launches
// overlap, a block takes half of an SM's registers, so that the next launch can sit beside it.
#pragma once

#include "cuda/common/go_signal.cuh"
#include "cuda/lora/small_batch/routing.cuh"
#include "cuda/lora/table_copy.cuh"
#include "cuda/stream/copy_warps.cuh"
#include "cuda/stream/math_warps.cuh"

namespace linfuse::cuda::stream {

// nvcc cannot pass a Geometry as a template argument of a kernel.
template <WeightFormat F, int kTokens, int kRows>
__global__ void __launch_bounds__(kThreads, kLaunchesOverlap ? 2 : 1)
    stream_kernel(const __grid_constant__ StreamParams params) {
  constexpr Geometry kGeometry = kTokens <= kMaxDeepTokens ? deep(kTokens, kRows) : kWide;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& header = *reinterpret_cast<Header*>(memory);
  const SharedPlan& shared = params.shared;
  const Ring ring(header.full, header.empty, shared_address(memory + sizeof(Header)),
                  shared.stage_bytes, shared.stages);
  if (threadIdx.x == 0) {
    ring.init(kWeightThreads + kInputThreads, kMathThreads);
    Barrier(header.routed).init(32);  // all other warps wait for the routing warp's lanes
    fence_async_proxy();              // TMA counts on these barriers
  } else if (kHasTma && threadIdx.x == 32 && params.by_tma) {
    prefetch_map(params.weights);
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < kMathWarps) {
    multiply_all<F, kGeometry>(params, header, ring, warp);
  } else if (warp < (kMathThreads + kWeightThreads) / 32) {
    copy_weights<F, kGeometry>(params, header, ring);
  } else if (warp < (kMathThreads + kWeightThreads + kInputThreads) / 32) {
    copy_inputs<F, kGeometry>(params, header, ring);
  } else {
    AdapterData adapters;
    hand_over(params.go, [&] {
      adapters = lora::TableCopy<32>(params.problem.adapters).store(header.table);
      __syncwarp();
    });
    if (!params.problem.has_adapters()) return;
    small_batch::route(header.routing, params.problem, adapters, window_start());
    __syncwarp();
    const small_batch::Chunks chunks =
        small_batch::choose_chunks(header.routing.units, params.shrunk);
    if (lane_index() == 0) header.chunks = chunks;
    Barrier(header.routed).arrive();
  }
}

template <Variant kVariant, class F>
void launch_as(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  constexpr bool kConvertsGroups = kIsGrouped<F> && !kIsEightBit<F>;
  constexpr int kTall8 = most_deep_rows(8, kConvertsGroups, kVariant);
  constexpr int kTall16 = most_deep_rows(16, kConvertsGroups, kVariant);
  const auto kernel = geometry == deep(8, kDeepRows)    ? stream_kernel<F, 8, kDeepRows>
                      : geometry == deep(16, kDeepRows) ? stream_kernel<F, 16, kDeepRows>
                      : geometry == deep(8, kTall8)     ? stream_kernel<F, 8, kTall8>
                      : geometry == deep(16, kTall16)
                          ? stream_kernel<F, 16, kTall16>
                          : stream_kernel<F, kWide.tokens(), kWide.rows()>;
  launch(kernel, {grid, kThreads, params.shared.bytes(), true}, params, stream);
}

}  // namespace linfuse::cuda::stream
