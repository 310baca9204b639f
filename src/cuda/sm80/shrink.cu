// x · Aᵀ for the mma kernel. A row of blocks serves each tile of pairs, and a block takes 16 ranks
// of one segment and slice at a time. Its warps share out K, read both operands straight into
// fragments, and add their sums in a fixed order.
#include "cuda/common/float4.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/lora/sizes.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {
namespace {

using lora::kUnitRanks;

constexpr int kWarps = 8;
/// A quad of lanes reads this many inputs of a row at once. Any order of K will do that A and x
/// share.
constexpr int kQuadInputs = 32;

struct Shared {
  Float4 sums[kWarps][32];
  Segments segments;
};

/// A warp's share of the products of 16 ranks and 8 pairs. A lane has `x` of pair g.
template <class T>
__device__ __forceinline__ Float4 multiply(const Problem& problem, const SliceEntry& entry,
                                           int first_rank, const uint4* x) {
  const int pieces = static_cast<int>(a_stride(problem.k) / 8);
  const int rank = first_rank + lane_index() / 4;
  const uint4* a = reinterpret_cast<const uint4*>(entry.a) + std::int64_t{rank} * pieces;
  Float4 sums = {};
#pragma unroll 4
  for (int first = warp_index() * kQuadInputs / 8; first < pieces;
       first += kWarps * kQuadInputs / 8) {
    const int piece = first + lane_index() % 4;
    const uint4 inputs = piece < pieces ? x[piece] : uint4{};
    const uint4 upper = piece < pieces && rank < entry.rank ? a[piece] : uint4{};
    const uint4 lower = piece < pieces && rank + 8 < entry.rank ? a[8 * pieces + piece] : uint4{};
    mma<T>(sums.values, {upper.x, lower.x, upper.y, lower.y}, inputs.x, inputs.y);
    mma<T>(sums.values, {upper.z, lower.z, upper.w, lower.w}, inputs.z, inputs.w);
  }
  return sums;
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    shrink_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& [sums, segments] = *reinterpret_cast<Shared*>(memory);
  // In this order, so that the product may read at once whatever this may.
  wait_for_predecessor();
  release_successor();
  const Problem& problem = params.problem;
  const TokenTile tile = tile_at(params.routing, blockIdx.x);
  PairAdapter own;
  if (threadIdx.x < tile.count) {
    own = PairAdapter::of(params, pair_of(params.routing, tile, threadIdx.x), tile.expert);
  }
  const int segment_count = find_segments(segments, own, tile.count);
  const int slices = problem.adapters.slices;
  const int items = segment_count * slices * ceil_div(problem.adapters.max_rank, kUnitRanks);
#pragma unroll 1
  for (int item = blockIdx.y; item < items; item += gridDim.y) {
    const Segments::Segment segment = segments.list[item % segment_count];
    const int slice = item / segment_count % slices;
    const int first_rank = item / segment_count / slices * kUnitRanks;
    const int slot = segments.slots[segments.sorted[segment.first]];
    const SliceEntry entry = slot_entries(problem.adapters, slot)[slice];
    if (first_rank >= entry.rank) continue;
    const auto pair = [&](int member) {
      const int token = segments.sorted[segment.first + min(member, segment.count - 1)];
      return pair_of(params.routing, tile, token);
    };
    const std::byte* x = problem.x.row(pair(lane_index() / 4) / params.pairs_per_input);
    sums[warp_index()][lane_index()] =
        multiply<T>(problem, entry, first_rank, reinterpret_cast<const uint4*>(x));
    __syncthreads();  // the first four warps wait for all sums
    // A thread has element threadIdx.x % 4 of lane threadIdx.x / 4.
    const int member = threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    const int rank = first_rank + threadIdx.x / 16 + threadIdx.x % 4 / 2 * 8;
    if (threadIdx.x < 128 && member < segment.count &&
        rank < round_up(int{entry.rank}, kFactorPadding)) {
      float sum = 0.0F;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][threadIdx.x / 4][threadIdx.x % 4];
      // An infinite input times the zeros past the rank is no 0.
      params.shrunk.of(pair(member), slice)[rank] = rank < entry.rank ? round_to_tf32(sum) : 0.0F;
    }
    __syncthreads();  // the next item waits for those reads
  }
}

}  // namespace

void launch_shrink(const Params& params, const DeviceInfo& device, Stream stream) {
  constexpr int kBlocksPerSm = 4;
  const AdapterData& adapters = params.problem.adapters;
  const Routing& routing = params.routing;
  const int most_items = std::min(routing.tile_tokens, routing.pairs) * adapters.slices *
                         ceil_div(adapters.max_rank, kUnitRanks);
  const dim3 grid(
      routing.tile_count,
      std::min(ceil_div(kBlocksPerSm * device.processors, routing.tile_count), most_items));
  const bool half = params.problem.x.dtype == DType::kFloat16;
  launch(half ? shrink_kernel<Half> : shrink_kernel<BFloat16>,
         {grid, 32 * kWarps, sizeof(Shared), true}, params, stream);
}

}  // namespace linfuse::cuda::sm80
