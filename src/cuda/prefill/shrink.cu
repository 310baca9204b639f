// The segmented shrink. A row of clusters serves each window of tokens.
#include "cuda/prefill/shrink.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"

namespace linfuse::cuda::prefill {
namespace {

/// From here, large teams gain more than they delay a GEMM that follows.
constexpr int kLongK = 8192;
/// Before the expand, two blocks can share a multiprocessor.
constexpr int kLoneShrinkBytes = 104 << 10;

/// The modest kernel fits beside the narrow GEMM. The other reads x and A fewer times.
struct ShrinkShape {
  int units;
  int group_shift;
  int registers;

  [[nodiscard]] constexpr int token_tiles() const { return (1 << group_shift) / 8; }
};

constexpr ShrinkShape shape_of(bool modest) {
  return modest ? ShrinkShape{3, 4, 96} : ShrinkShape{4, 5, 168};
}

template <class T, bool kModest>
using ItemOf = ShrinkItem<T, shape_of(kModest).units, shape_of(kModest).token_tiles()>;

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
      if (2 * (2 * item_units + kShape.token_tiles()) > params.slots) break;  // two steps must fit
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
    router.route(routing, id, shape_of(kModest).group_shift, [&](int used) {
      int rank = 0;
#pragma unroll 4
      for (int slice = 0; slice < adapters.slices; ++slice) {
        rank = max(rank, int{entry_of(adapters, used, slice).rank});
      }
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
          .run(turn);
    }
  }
}

template <bool kModest>
void launch_as(ShrinkParams params, int blocks, int shared_bytes, Stream stream) {
  constexpr int kHeaderBytes = sizeof(typename ItemOf<Half, kModest>::Header);
  params.slots = (shared_bytes - kHeaderBytes) / kSlotBytes;
  const int cluster = 1 << params.cluster_shift;
  const int windows = params.windows.count;
  const dim3 grid(std::max(blocks / cluster / windows, 1) * cluster, windows);
  const bool half = params.problem.x.dtype == DType::kFloat16;
  launch(half ? shrink_kernel<Half, kModest> : shrink_kernel<BFloat16, kModest>,
         {grid, kWindowTokens, shared_bytes, true, cluster}, params, stream);
}

}  // namespace

void launch_shrink(const Problem& problem, const Shrunk& shrunk, bool beside_gemm,
                   const DeviceInfo& device, Stream stream) {
  const auto in_clusters = [&](int shift) {
    return ShrinkParams{problem, shrunk, Windows(problem), shift};
  };
  const int blocks = device.processors;
  if (problem.tokens > kMaxModestTokens) {
    launch_as<false>(in_clusters(1), blocks, device.max_shared_bytes, stream);
  } else if (beside_gemm) {
    // More blocks would double up on some multiprocessors, where the GEMM would have to wait.
    launch_as<true>(in_clusters(2), processors_for_large_clusters(device), kModestShrinkBytes,
                    stream);
  } else if (problem.has_base() && problem.k < kLongK) {
    launch_as<true>(in_clusters(1), blocks, kModestShrinkBytes, stream);
  } else {
    launch_as<true>(in_clusters(kMaxClusterShift), blocks, kLoneShrinkBytes, stream);
  }
}

}  // namespace linfuse::cuda::prefill
