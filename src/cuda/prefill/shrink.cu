// The segmented shrink. A row of clusters serves each window of tokens.
#include "cuda/prefill/shrink.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"

namespace linfuse::cuda::prefill {
namespace {

/// Before the expand, two blocks can share a multiprocessor.
constexpr int kLoneShrinkBytes = 104 << 10;

/// The modest kernel fits beside the narrow GEMM. The other reads x fewer times.
struct ShrinkShape {
  int units;
  int token_tiles;
  int registers;
};

constexpr ShrinkShape shape_of(bool modest) {
  return modest ? ShrinkShape{3, 2, 96} : ShrinkShape{4, 4, 168};
}

template <class T, bool kModest>
using ItemOf = ShrinkItem<T, shape_of(kModest).units, shape_of(kModest).token_tiles>;

struct Division {
  int team_shift;
  int item_units;
  int items;
};

/// The largest teams that can finish in one round, and then the smallest items.
template <bool kModest>
__device__ __forceinline__ Division divide(const ShrinkParams& params, int groups, int units) {
  constexpr ShrinkShape kShape = shape_of(kModest);
  Division division{};
#pragma unroll 1
  for (int shift = params.cluster_shift; shift >= 0; --shift) {
#pragma unroll
    for (int item_units = 1; item_units <= kShape.units; ++item_units) {
      if (2 * (2 * item_units + kShape.token_tiles) > params.slots) break;  // two steps must fit
      division = {shift, item_units, groups * ceil_div(units, item_units)};
      if (division.items <= gridDim.x >> shift) return division;
    }
  }
  return division;
}

template <class T, bool kModest>
__global__ void __maxnreg__(shape_of(kModest).registers)
    shrink_kernel(const __grid_constant__ ShrinkParams params) {
  if constexpr (!kHasWgmma) {
    __trap();  // only sm_90a has this kernel
  } else {
    using Item = ItemOf<T, kModest>;
    extern __shared__ __align__(1024) std::byte memory[];
    auto& header = *reinterpret_cast<typename Item::Header*>(memory);
    auto& router = *reinterpret_cast<Router*>(&header + 1);
    const AdapterData& adapters = params.problem.adapters;
    Routing& routing = header.routing;

    prefetch_table(adapters);
    router.clear();
    if (threadIdx.x == 0) {
      header.largest_rank = 0;
      Barrier(header.landed).init(1);
    }
    cluster_arrive();
    __syncthreads();  // all wait for the empty table
    // In this order, the next kernel may read the caller's tensors as soon as it starts.
    wait_for_predecessor();
    release_successor();
    const int id = id_of_thread(params.problem, params.windows);
    router.route(routing, id, params.group_shift, [&](int used) {
      int rank = 0;
#pragma unroll 4
      for (int slice = 0; slice < adapters.slices; ++slice)
        rank = max(rank, entry_of(adapters, used, slice).rank);
      atomicMax(&header.largest_rank, rank);
    });

    const int groups = routing.group_count;
    const int units = adapters.slices * ceil_div(header.largest_rank, kUnitRanks);
    const Division division = divide<kModest>(params, groups, units);
    const int teams = gridDim.x >> division.team_shift;
    int turn = 0;
    for (unsigned item = blockIdx.x >> division.team_shift; item < division.items; item += teams) {
      const int first_unit = item / groups * division.item_units;
      Item(params, header, routing.groups[item % groups], first_unit,
           min(division.item_units, units - first_unit), division.team_shift)
          .run(turn++);
    }
  }
}

template <class T, bool kModest>
void launch_as(ShrinkParams params, LaunchShape shape, Stream stream) {
  constexpr int kHeaderBytes = sizeof(typename ItemOf<T, kModest>::Header);
  params.slots = (shape.shared_bytes - kHeaderBytes) / kSlotBytes;
  launch(shrink_kernel<T, kModest>, shape, params, stream);
}

}  // namespace

void launch_shrink(const Problem& problem, const Shrunk& shrunk, const DeviceInfo& device,
                   Stream stream) {
  const Windows windows(problem);
  const bool modest = problem.tokens <= kMaxModestTokens;
  ShrinkParams params{.problem = problem,
                      .shrunk = shrunk,
                      .windows = windows,
                      .group_shift = 5,
                      .cluster_shift = 1};
  int shared_bytes = device.max_shared_bytes;
  if (modest) {
    // Clusters of more than two double up on some multiprocessors, where a GEMM would have to wait.
    params.group_shift = 4;
    params.cluster_shift = problem.has_base() ? 1 : 3;
    shared_bytes = problem.has_base() ? kModestShrinkBytes : kLoneShrinkBytes;
  }
  const int cluster = 1 << params.cluster_shift;
  const int clusters = std::max(device.processors / cluster / windows.count, 1);
  const LaunchShape shape{dim3(clusters * cluster, windows.count), kWindowTokens, shared_bytes,
                          true, cluster};
  const bool half = problem.x.dtype == DType::kFloat16;
  const auto launch = modest ? (half ? launch_as<Half, true> : launch_as<BFloat16, true>)
                             : (half ? launch_as<Half, false> : launch_as<BFloat16, false>);
  launch(params, shape, stream);
}

}  // namespace linfuse::cuda::prefill
