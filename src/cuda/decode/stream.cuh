// The stream kernel. Where launches overlap, a block takes half of a multiprocessor's registers, so
// that the next launch can sit beside it wherever its shared memory allows.
#pragma once

#include "cuda/decode/copy_warps.cuh"
#include "cuda/decode/math_warps.cuh"
#include "cuda/formats/formats.cuh"
#include "cuda/lora/routing.cuh"
#include "cuda/lora/table_copy.cuh"

namespace linfuse::cuda::decode {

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
    const AdapterData adapters = lora::TableCopy<32>(params.problem.adapters).store(header.table);
    __syncwarp();
    // In this order, the finish kernel may read the caller's tensors as soon as it starts.
    wait_for_predecessor();
    release_successor();
    if (!params.problem.has_adapters()) return;
    lora::route(header.routing, params.problem, adapters, window_start());
    __syncwarp();
    const lora::Chunks chunks = lora::choose_chunks(header.routing.units, params.shrunk);
    if (lane_index() == 0) header.chunks = chunks;
    Barrier(header.routed).arrive();
  }
}

template <class F>
void launch_stream_of(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream) {
  constexpr int kTall = kIsGrouped<F> ? kDeepRows : kTallRows;
  const auto kernel = geometry == deep(8, kDeepRows)    ? stream_kernel<F, 8, kDeepRows>
                      : geometry == deep(16, kDeepRows) ? stream_kernel<F, 16, kDeepRows>
                      : geometry == deep(8, kTall)      ? stream_kernel<F, 8, kTall>
                      : geometry == deep(16, kTall)
                          ? stream_kernel<F, 16, kTall>
                          : stream_kernel<F, kWide.tokens(), kWide.rows()>;
  launch(kernel, {grid, kThreads, params.shared.bytes(), true}, params, stream);
}

}  // namespace linfuse::cuda::decode
