#include "cuda/ptx/overlap.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {
namespace {

constexpr int kReorderThreads = 256;

/// A block for each place of each tile.
__global__ void __launch_bounds__(kReorderThreads)
    reorder_kernel(const __grid_constant__ Params params) {
  release_successor();
  wait_for_predecessor();
  const Problem& problem = params.problem;
  const TokenTile tile = tile_at(params.pairs, blockIdx.x);
  if (blockIdx.y >= tile.count) return;
  const Member* members = params.pairs.members;
  const int pair = members != nullptr ? members[tile.first + blockIdx.y].pair : tile.first;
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

void launch_reorder(const Params& params, Stream stream) {
  const dim3 grid(params.pairs.tile_count, params.pairs.tile_tokens);
  launch(reorder_kernel, {grid, kReorderThreads, 0, true}, params, stream);
}

}  // namespace linfuse::cuda::sm80
