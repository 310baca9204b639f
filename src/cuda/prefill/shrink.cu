// The segmented shrink. A row of clusters serves each window of tokens.
#include "cuda/prefill/shrink.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"

namespace linfuse::cuda::prefill {
namespace {

/// The modest kernel fits beside the narrow GEMM. The other reads x fewer times.
struct ShrinkShape {
  int units;
  int token_tiles;
  int registers;
};

constexpr ShrinkShape shape_of(bool modest) {
  return modest ? ShrinkShape{2, 2, 96} : ShrinkShape{4, 4, 200};
}

template <class T, bool kModest>
using ItemOf = ShrinkItem<T, shape_of(kModest).units, shape_of(kModest).token_tiles>;

template <class T, bool kModest>
__global__ void __maxnreg__(shape_of(kModest).registers)
    shrink_kernel(const __grid_constant__ ShrinkParams params) {
  if constexpr (kHasWgmma) {
    using Item = ItemOf<T, kModest>;
    extern __shared__ __align__(1024) std::byte memory[];
    auto& header = *reinterpret_cast<typename Item::Header*>(memory);
    auto& router = *reinterpret_cast<Router*>(&header + 1);
    const AdapterData& adapters = params.problem.adapters;
    Routing& routing = header.routing;

    prefetch_table(adapters);
    router.clear(routing);
    if (threadIdx.x == 0) Barrier(header.landed).init(1);
    cluster_arrive();
    __syncthreads();
    // In this order, the next kernel may read the caller's tensors as soon as it starts.
    wait_for_predecessor();
    release_successor();
    const int id = id_of(params.problem, std::int64_t{blockIdx.y} * kWindowTokens + threadIdx.x);
    router.route(routing, adapters, id, params.group_shift);

    // Items take more units only while there are more of them than clusters.
    const int clusters = gridDim.x >> params.cluster_shift;
    const int groups = routing.group_count;
    const int units = adapters.slices * ceil_div(routing.largest_rank, kUnitRanks);
    int item_units = 1;
    int items = groups * units;
#pragma unroll
    for (int more = 2; more <= shape_of(kModest).units; ++more) {
      if (items <= clusters) break;
      item_units = more;
      items = groups * ceil_div(units, more);
    }

    int turn = 0;
    for (unsigned item = blockIdx.x >> params.cluster_shift; item < items; item += clusters) {
      const int first_unit = item / groups * item_units;
      Item(params, header, routing.groups[item % groups], first_unit,
           min(item_units, units - first_unit))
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
  const auto windows = static_cast<int>(ceil_div(problem.tokens, kWindowTokens));
  bool modest = problem.tokens <= kMaxModestTokens;
  ShrinkParams params{problem, shrunk, 4, 2};
  int blocks = device.processors;
  int shared_bytes = kModestShrinkBytes;
  if (!modest) {
    // Long runs of one adapter should fill the card, in groups as large as that allows.
    const auto fits = [&](int tokens) { return problem.tokens <= tokens * device.processors; };
    params.group_shift = fits(8) ? 4 : 5;
    params.cluster_shift = fits(16) ? 1 : 0;
    shared_bytes = device.max_shared_bytes;
  } else if (!problem.has_base()) {
    shared_bytes = 80 << 10;
  }
  const int cluster = 1 << params.cluster_shift;
  const int clusters = std::max(blocks / cluster / windows, 1);
  const LaunchShape shape{dim3(clusters * cluster, windows), kWindowTokens, shared_bytes, true,
                          cluster};
  const bool half = problem.x.dtype == DType::kFloat16;
  const auto launch = modest ? (half ? launch_as<Half, true> : launch_as<BFloat16, true>)
                             : (half ? launch_as<Half, false> : launch_as<BFloat16, false>);
  launch(params, shape, stream);
}

}  // namespace linfuse::cuda::prefill
