// The segmented shrink. A row of clusters serves each window of tokens, and all eight warps of a
// block do each step:
//
//   1. Fetch the pool's table, wait for the kernel before (PDL), and raise the go signal.
//   2. Group the window's tokens by id, a token to a thread, between barriers of the block.
//   3. For each item, copy A and x with cp.async and multiply, with two barriers a step.
//   4. Send each tile's sums to one block of the team, which waits on `landed` and writes them.
//
// The cluster's barrier keeps step 4 from starting until every block has set `landed` up.
#include "cuda/common/go_signal.cuh"
#include "cuda/common/runtime.h"
#include "cuda/lora/segmented/shrink.cuh"
#include "cuda/lora/table_copy.cuh"

namespace linfuse::cuda::lora::segmented {
namespace {

template <class T, bool kCompact>
using ItemOf = ShrinkItem<T, shape_of(kCompact).units, shape_of(kCompact).token_tiles()>;

struct Division {
  int team_shift;
  int item_units;
  int items;
};

/// The largest teams that can finish in one round, and then the smallest items. Failing that,
/// single blocks and the largest items. Each lane rates one choice.
template <bool kCompact>
__device__ __forceinline__ Division divide(const ShrinkParams& params, int segments, int units) {
  constexpr ShrinkShape kShape = shape_of(kCompact);
  const int shift = params.cluster_shift - lane_index() / 4;
  const int item_units = lane_index() % 4 + 1;
  const int items = segments * ceil_div<unsigned>(units, item_units);
  // The size of a team sets the order of the sums.
  const bool allowed = params.problem.batch_invariant ? shift == 0 : shift >= 0;
  const bool possible = allowed && item_units <= kShape.units &&
                        2 * (2 * item_units + kShape.token_tiles()) <= params.slots;  // two steps
  const unsigned in_one_round = __ballot_sync(kAllLanes, possible && items <= gridDim.x >> shift);
  const unsigned all = __ballot_sync(kAllLanes, possible);
  const int best = in_one_round != 0 ? __ffs(in_one_round) - 1 : 31 - __clz(all);
  return {params.cluster_shift - best / 4, best % 4 + 1, __shfl_sync(kAllLanes, items, best)};
}

template <class T, bool kCompact>
__global__ void __maxnreg__(shape_of(kCompact).registers)
    shrink_kernel(const __grid_constant__ ShrinkParams params) {
  using Item = ItemOf<T, kCompact>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& header = *reinterpret_cast<typename Item::Header*>(memory);
  auto& router = *reinterpret_cast<Router*>(&header + 1);
  Routing& routing = header.routing;

  const TableCopy<kWindowTokens> table(params.problem.adapters);
  router.clear();
  if (threadIdx.x == kWindowTokens - 1) {
    header.largest_rank = 0;
    Barrier(header.landed).init(1);
  }
  cluster_arrive();
  if (threadIdx.x < 32) hand_over(params.go, [] {});
  wait_for_predecessor();
  if (kMaySpill<T>) clear_spill_flags(params.shrunk);
  const int id = id_of_thread(params.problem, params.windows);
  const AdapterData adapters = table.store(header.table);
  // All wait for both tables.
  if (__syncthreads_or(id != kNoAdapter) == 0) return cluster_wait();
  router.route(routing, id, shape_of(kCompact).segment_shift, [&](int used) {
    int rank = 0;
#pragma unroll 4
    for (int slice = 0; slice < adapters.slices; ++slice) {
      rank = max(rank, int{entry_of(adapters, used, slice).rank});
    }
    atomicMax(&header.largest_rank, rank);
  });

  const int segments = routing.segment_count;
  const int units = adapters.slices * ceil_div(header.largest_rank, kUnitRanks);
  const Division division = divide<kCompact>(params, segments, units);
  const int teams = gridDim.x >> division.team_shift;
  int turn = 0;
  for (unsigned item = blockIdx.x >> division.team_shift; item < division.items; item += teams) {
    const int first_unit = item / segments * division.item_units;
    Item(params, adapters, header, routing.segments[item % segments], first_unit,
         min(division.item_units, units - first_unit), division.team_shift)
        .run(turn);
  }
  if (turn == 0) cluster_wait();
}

template <bool kCompact>
void launch_as(ShrinkParams params, const ShrinkLaunch& how, Stream stream) {
  constexpr int kHeaderBytes = sizeof(typename ItemOf<Half, kCompact>::Header);
  params.slots = (how.shared_bytes - kHeaderBytes) / kSlotBytes;
  const int cluster = 1 << how.cluster_shift;
  const int windows = params.windows.count;
  const dim3 grid(
      std::clamp(how.processors / cluster / windows, 1, kSpillFlags / cluster) * cluster, windows);
  const bool half = params.problem.x.dtype == DType::kFloat16;
  launch(half ? shrink_kernel<Half, kCompact> : shrink_kernel<BFloat16, kCompact>,
         {grid, kWindowTokens, how.shared_bytes, true, cluster}, params, stream);
}

}  // namespace

void launch_shrink(const Problem& problem, const Shrunk& shrunk, const ShrinkLaunch& how,
                   GoSignal go, Stream stream) {
  const ShrinkParams params{problem, shrunk, go, Windows(problem), how.cluster_shift};
  (how.compact ? launch_as<true> : launch_as<false>)(params, how, stream);
}

}  // namespace linfuse::cuda::lora::segmented
