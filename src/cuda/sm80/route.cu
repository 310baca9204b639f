#include "cuda/common/warp.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/sm80/route.h"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {
namespace {

constexpr int kMaxRouteThreads = 1024;
constexpr int kReorderThreads = 256;

struct RouteParams {
  Rows expert_ids;
  Routing routing;
};

/// One warp turns each expert's count into its first place, and lists its tiles.
__device__ __forceinline__ void list_tiles(const Routing& routing, int* counts) {
  int places = 0;
  int tiles = 0;
  for (int expert = lane_index(); expert < round_up(routing.experts, 32); expert += 32) {
    const int count = expert < routing.experts ? counts[expert] : 0;
    const int own_tiles = ceil_div(count, routing.tile_tokens);
    const int first_place = places + inclusive_sum(count) - count;
    const int first_tile = tiles + inclusive_sum(own_tiles) - own_tiles;
    if (count > 0) counts[expert] = first_place;
    for (int tile = 0; tile < own_tiles; ++tile) {
      const int done = tile * routing.tile_tokens;
      routing.tiles[first_tile + tile] = {expert, first_place + done,
                                          min(count - done, routing.tile_tokens)};
    }
    places = __shfl_sync(kAllLanes, first_place + count, 31);
    tiles = __shfl_sync(kAllLanes, first_tile + own_tiles, 31);
  }
  for (int tile = tiles + lane_index(); tile < routing.tile_count; tile += 32)
    routing.tiles[tile] = {};
}

/// One block. The order within an expert may change from call to call, but no pair's bits depend on
/// it.
__global__ void __launch_bounds__(kMaxRouteThreads)
    route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ int counts[];
  const Routing& routing = params.routing;
  const Rows& ids = params.expert_ids;
  const auto for_each_pair = [&](const auto& visit) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < routing.pairs; pair += blockDim.x) {
      const std::int64_t expert = load_index(
          ids.data, ids.dtype, pair / routing.choices * ids.stride + pair % routing.choices);
      if (expert >= 0 && expert < routing.experts) visit(pair, counts + expert);
    }
  };
  release_successor();
  for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();  // the counting waits for the zeros
  wait_for_predecessor();
  for_each_pair([](int /*pair*/, int* count) { atomicAdd(count, 1); });
  __syncthreads();  // the first warp waits for the counts
  if (threadIdx.x < 32) list_tiles(routing, counts);
  __syncthreads();  // all wait for each expert's first place
  for_each_pair([&](int pair, int* place) { routing.order[atomicAdd(place, 1)] = pair; });
}

/// A block for each place of each tile.
__global__ void __launch_bounds__(kReorderThreads)
    reorder_kernel(const __grid_constant__ Params params) {
  release_successor();
  wait_for_predecessor();
  const Problem& problem = params.problem;
  const TokenTile tile = tile_at(params.routing, blockIdx.x);
  if (blockIdx.y >= tile.count) return;
  const int pair = pair_of(params.routing, tile, blockIdx.y);
  const auto* x =
      reinterpret_cast<const std::uint16_t*>(problem.x.row(pair / params.pairs_per_input));
  auto* placed = reinterpret_cast<std::uint16_t*>(problem.base.values.row(pair));
  for (int piece = threadIdx.x; piece < problem.weight.place_count / 8; piece += kReorderThreads) {
    reinterpret_cast<uint4*>(placed)[piece] = {};
  }
  __syncthreads();  // the inputs wait for the zeros of places that have none
  const std::int32_t* places = problem.weight.places + tile.expert * problem.k;
  for (int input = threadIdx.x; input < problem.k; input += kReorderThreads)
    placed[places[input]] = x[input];
}

}  // namespace

Routing carve_routing(const MoeProblem& problem, int tile_tokens, ScratchCarver& carver) {
  const auto pairs = static_cast<int>(problem.pairs());
  // Each expert that is used has at least one pair, and at most one tile that is not full.
  const int used = std::min(pairs, problem.experts);
  const int tile_count = used + (pairs - used) / tile_tokens;
  return {.pairs = pairs,
          .tile_tokens = tile_tokens,
          .tile_count = tile_count,
          .experts = problem.experts,
          .choices = problem.choices,
          .tiles = carver.take<TokenTile>(used + pairs / kTileTokens[0]),
          .order = carver.take<int>(pairs)};
}

void launch_route(const MoeProblem& problem, const Routing& routing, Stream stream) {
  const int threads = std::min(round_up(routing.pairs, 128), kMaxRouteThreads);
  launch(route_kernel, {dim3(1), threads, routing.experts * static_cast<int>(sizeof(int)), true},
         RouteParams{problem.expert_ids, routing}, stream);
}

void launch_reorder(const Params& params, Stream stream) {
  const dim3 grid(params.routing.tile_count, params.routing.tile_tokens);
  launch(reorder_kernel, {grid, kReorderThreads, 0, true}, params, stream);
}

}  // namespace linfuse::cuda::sm80
