// Every block counts all the pairs, and then places its own share of them. The order within an
// expert may change from call to call, but no pair's bits depend on it.
#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/common/warp.cuh"
#include "cuda/experts/routing.h"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::experts {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlocks = 32;

struct Params {
  Rows expert_ids;
  Rows adapter_ids;  ///< null data without adapters
  int pairs;
  int choices;
  int experts;
  int block_pairs;
  Routing routing;
};

/// What some experts take up.
struct Room {
  int places = 0;
  int tiles = 0;

  __device__ __forceinline__ void add(const Routing& routing, int count) {
    places += round_up(count, routing.step);
    tiles += ceil_div(count, routing.tile_tokens);
  }

  /// A whole warp calls this.
  __device__ __forceinline__ static Room of_first(int experts, const Routing& routing,
                                                  const int* counts) {
    Room room;
    for (int expert = lane_index(); expert < experts; expert += 32) {
      room.add(routing, counts[expert]);
    }
    return {__reduce_add_sync(kAllLanes, room.places), __reduce_add_sync(kAllLanes, room.tiles)};
  }
};

template <class Visit>
__device__ __forceinline__ void for_each_pair(const Params& params, int begin, int end,
                                              const Visit& visit) {
  constexpr int kAtOnce = 4;
  const Rows& ids = params.expert_ids;
  const std::int64_t gap = ids.stride - params.choices;
  for (int first = begin + threadIdx.x; first < end; first += kAtOnce * blockDim.x) {
    std::int64_t indices[kAtOnce];
    std::int64_t chosen[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      indices[i] = min(first + i * static_cast<int>(blockDim.x), end - 1);
      if (gap != 0) indices[i] += static_cast<int>(indices[i]) / params.choices * gap;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) chosen[i] = load_index(ids.data, ids.dtype, indices[i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = first + i * blockDim.x;
      const bool exists = chosen[i] >= 0 && chosen[i] < params.experts;
      if (pair < end) visit(pair, exists ? static_cast<int>(chosen[i]) : -1);
    }
  }
}

/// An expert's tiles are of about equal size.
__device__ __forceinline__ void list_tiles(const Routing& routing, int expert, int count, Room own,
                                           Room before) {
  const int each = round_up(ceil_div(count, own.tiles), routing.step);
  for (int tile = 0; tile < own.tiles; ++tile) {
    routing.tiles[before.tiles + tile] = {expert, before.places + tile * each,
                                          min(count - tile * each, each)};
  }
  for (int place = count; place < own.places; ++place) routing.members[before.places + place] = {};
}

__global__ void __launch_bounds__(kMaxThreads) route_kernel(const __grid_constant__ Params params) {
  extern __shared__ int counts[];
  // Each expert's next place, which first counts the pairs of earlier blocks.
  int* next = counts + params.experts;
  const Routing& routing = params.routing;
  const Rows& adapter_ids = params.adapter_ids;
  const int begin = blockIdx.x * params.block_pairs;
  const int end = min(begin + params.block_pairs, params.pairs);
  release_successor();
  for (int i = threadIdx.x; i < 2 * params.experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();  // the counting waits for the zeros
  wait_for_predecessor();
  if (adapter_ids.data != nullptr && begin + threadIdx.x < end) {
    touch(adapter_ids.row((begin + threadIdx.x) / params.choices));
  }
  for_each_pair(params, 0, params.pairs, [&](int pair, int expert) {
    if (expert < 0) return;
    atomicAdd(counts + expert, 1);
    if (pair < begin) atomicAdd(next + expert, 1);
  });
  __syncthreads();  // all wait for the counts

  for (int expert = threadIdx.x; expert < round_up(params.experts, 32); expert += blockDim.x) {
    const int count = expert < params.experts ? counts[expert] : 0;
    Room own;
    own.add(routing, count);
    Room before = Room::of_first(expert - lane_index(), routing, counts);
    before.places += inclusive_sum(own.places) - own.places;
    before.tiles += inclusive_sum(own.tiles) - own.tiles;
    if (count == 0) continue;
    next[expert] += before.places;
    if (expert % gridDim.x == blockIdx.x) list_tiles(routing, expert, count, own, before);
  }
  __syncthreads();  // all wait for each expert's next place

  for_each_pair(params, begin, end, [&](int pair, int expert) {
    const int place = routing.places[pair] = expert >= 0 ? atomicAdd(next + expert, 1) : -1;
    if (expert < 0) return;
    const std::int64_t id = adapter_ids.data != nullptr
                                ? load_index(adapter_ids.data, adapter_ids.dtype,
                                             pair / params.choices * adapter_ids.stride)
                                : -1;
    routing.members[place] = {pair, slot_of(id, expert, params.experts)};
  });
  const Room used = Room::of_first(params.experts, routing, counts);
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int threads = gridDim.x * blockDim.x;
  for (int i = used.tiles + thread; i < routing.tile_count; i += threads) routing.tiles[i] = {};
  for (int i = used.places + thread; i < routing.place_count; i += threads) routing.members[i] = {};
}

}  // namespace

Routing carve_routing(const MoeProblem& problem, int tile_tokens, int step, ScratchCarver& carver) {
  const auto pairs = static_cast<int>(problem.pairs());
  // Each expert that is used has at least one pair, and at most one run that is not full.
  const int used = std::min(pairs, problem.experts);
  const auto runs_of = [&](int length) { return used + (pairs - used) / length; };
  return {.tile_tokens = tile_tokens,
          .step = step,
          .tile_count = runs_of(tile_tokens),
          .place_count = runs_of(step) * step,
          .tiles = carver.take<TokenTile>(runs_of(tile_tokens)),
          .members = carver.take<Member>(runs_of(step) * step),
          .places = carver.take<int>(pairs)};
}

void launch_route(const MoeProblem& problem, const Routing& routing, Stream stream) {
  const auto pairs = static_cast<int>(problem.pairs());
  const int blocks = std::min(ceil_div(pairs, kMaxThreads), kMaxBlocks);
  const int threads = std::min(round_up(std::max(pairs, problem.experts), 128), kMaxThreads);
  launch(route_kernel,
         {dim3(blocks), threads, 2 * problem.experts * static_cast<int>(sizeof(int)), true},
         Params{problem.expert_ids, problem.adapter_ids(), pairs, problem.choices, problem.experts,
                ceil_div(pairs, blocks), routing},
         stream);
}

}  // namespace linfuse::cuda::experts
