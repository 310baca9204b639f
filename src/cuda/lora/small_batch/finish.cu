// The finish kernel: a block owns some output columns of one segment of tokens. It starts beside
// the stream kernel and fetches B meanwhile, so little more than one trip to L2 follows the PDL
// wait.
//
//   warps    role                                     waits for                    signals
//   0 to 7   expand, add the splits, write            PDL, gathered, full[stage]   empty[stage]
//   8 to 10  sum x · Aᵀ over its chunks, round it     PDL                          gathered
//   11       groups the tokens, then copies B         go, empty[stage]             full[stage]
//
// The whole block waits for the segments at its start. Named barrier 1 joins the output warps.
#include <algorithm>

#include "cuda/common/go_signal.cuh"
#include "cuda/common/runtime.h"
#include "cuda/lora/small_batch/finish.h"
#include "cuda/lora/small_batch/finish_inputs.cuh"
#include "cuda/lora/small_batch/finish_outputs.cuh"
#include "cuda/lora/small_batch/routing.cuh"
#include "cuda/lora/table_copy.cuh"

namespace linfuse::cuda::lora::small_batch {
namespace {

/// `kSliced` is for several slices and no gate. Even skipping its code costs other layers 0.2 µs.
template <class T, bool kGated, bool kSliced>
__global__ void __launch_bounds__(kFinishThreads, 2)
    finish_kernel(const __grid_constant__ FinishParams params) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& header = *reinterpret_cast<FinishHeader*>(shared);
  const Problem& problem = params.problem;
  const std::int64_t first_token = std::int64_t{blockIdx.x} * kWindowTokens;
  const int first_thread = 32 * warp_index();
  const bool routes = first_thread == kOutputThreads + kGatherThreads;
  release_successor();
  if (problem.adapters.staged) {
    if (params.go.word != nullptr) wait_for(params.go);
    __threadfence();  // drops an earlier table at this address from L1
  }
  if (routes) {
    // The deltas have no use for their room yet.
    static_assert(sizeof(header.deltas) >= 8 * kCopiedTableWords);
    auto& table = reinterpret_cast<std::uint64_t(&)[kCopiedTableWords]>(header.deltas);
    // The gate leaves no registers for the copy, and its product hides the table's latency.
    const AdapterData adapters =
        kGated ? problem.adapters : TableCopy<32>(problem.adapters).store(table);
    __syncwarp();
    if (params.go.word != nullptr) wait_for(params.go);
    route(header.routing, problem, adapters, first_token);
    __syncwarp();
    assign_share(header, params);
  } else if (threadIdx.x == 32) {
    Ring(header.full, header.empty, 0, 0, kMaxBStages).init(kRunArrivals, kOutputThreads);
    Barrier(header.gathered).init(kGatherThreads);  // the output warps wait for x · Aᵀ
    if (kMaySpill<T>) header.spilled_chunks = 0;
    fence_async_proxy();
  } else if (threadIdx.x <= kMaxSlices) {
    const bool inner = threadIdx.x < problem.adapters.slices;
    header.slice_bounds[threadIdx.x] =
        inner ? slice_bounds(problem.adapters)[threadIdx.x] : problem.n;
  }
  __syncthreads();

  const Share& share = header.share;
  const Segment& segment = header.routing.segments[share.segment];
  const Ring ring(header.full, header.empty, shared_address(shared + share.ring_offset),
                  share.stage_bytes, share.stages);
  auto* shrunk = reinterpret_cast<std::uint16_t*>(shared + sizeof(FinishHeader));
  if (share.begin < share.end) {
    if (first_thread < kOutputThreads) {
      write_outputs<T, kGated, kSliced>(params, header, segment, first_token,
                                        shared_address(shrunk), ring);
    } else if (segment.kind == SegmentKind::kAdapter && routes) {
      copy_b<kSliced>(problem, header, segment, ring);
    } else if (segment.kind == SegmentKind::kAdapter) {
      gather_shrunk<T>(params, header, segment, first_token, shrunk);
    }
  }
  // A block without columns stays too, so that the next launch finds one free place on each
  // SM, and so that this grid never ends before its predecessor.
  wait_for_predecessor();
  lower(params.go);
}

template <class T>
auto kernel_for(const Problem& problem) {
  if (problem.gated()) return finish_kernel<T, true, false>;
  return problem.adapters.slices > 1 ? finish_kernel<T, false, true>
                                     : finish_kernel<T, false, false>;
}

bool holds_whole_quads(const Rows& rows, DType dtype) {
  return rows.data == nullptr || (rows.dtype == dtype && rows.aligned_to(8));
}

}  // namespace

int finish_min_shared_bytes(const Problem& problem) {
  const AdapterData& adapters = problem.adapters;
  return ring_offset(adapters.slices * round_up(adapters.max_rank, kUnitRanks)) +
         kColumnStep * column_bytes(adapters.max_rank, problem.gated());
}

void launch_finish(const Problem& problem, const Products& products, const Shrunk& shrunk,
                   GoSignal go, const DeviceInfo& device, int shared_bytes, Stream stream) {
  const auto windows = static_cast<int>(ceil_div(problem.tokens, kWindowTokens));
  // Each segment needs a block. Every slot, no adapter and bad ids may each leave one that isn't
  // full.
  const auto most_segments = static_cast<int>(std::min<std::int64_t>(
      std::int64_t{problem.adapters.slots} + 2 + (kWindowTokens - 1) / kSegmentTokens,
      kWindowTokens));
  const int blocks = std::max(ceil_div(device.processors, windows), most_segments);
  shared_bytes = std::max(shared_bytes, finish_min_shared_bytes(problem));
  const bool whole_quads = holds_whole_quads(problem.out, problem.x.dtype) &&
                           holds_whole_quads(problem.residual, problem.x.dtype) &&
                           !(problem.gated() && problem.residual.data != nullptr);
  launch(problem.x.dtype == DType::kFloat16 ? kernel_for<Half>(problem)
                                            : kernel_for<BFloat16>(problem),
         {dim3(windows, blocks), kFinishThreads, shared_bytes, true},
         FinishParams{problem, products, shrunk, go, shared_bytes, whole_quads}, stream);
}

}  // namespace linfuse::cuda::lora::small_batch
