// x · Aᵀ for the mma kernel. A row of blocks serves each tile of pairs, or each pair, and a block
// takes 16 ranks of one segment, slice and chunk of K at a time. Its warps share out the chunk,
// read both operands straight into fragments, and add their sums in a fixed order.
#include "cuda/common/float4.cuh"
#include "cuda/common/go_signal.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/lora/sizes.h"
#include "cuda/ptx/mma.cuh"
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

struct Item {
  Segments::Segment segment;
  int chunk;
  int slice;
  int first_rank;
  const std::byte* a;  ///< at that rank
  int ranks;           ///< from there on; not positive if the slot is empty

  __device__ __forceinline__ Item(const Params& params, const Segments& segments,
                                  unsigned segment_count, unsigned index) {
    const Problem& problem = params.problem;
    segment = segments.list[index % segment_count];
    index /= segment_count;
    chunk = index % params.shrunk.chunks;
    index /= params.shrunk.chunks;
    slice = index % problem.adapters.slices;
    first_rank = index / problem.adapters.slices * kUnitRanks;
    const SliceEntry entry = load_entry(problem.adapters, slot_of(segments, segment), slice);
    a = entry.a + 2 * first_rank * a_stride(problem.k);
    ranks = entry.rank - first_rank;
  }
};

/// Returns the number of segments. The whole block calls this.
__device__ __forceinline__ int list_segments(const Params& params, Segments& segments) {
  const AdapterData& adapters = params.problem.adapters;
  if (!params.shrinks_by_pair) {
    const OwnToken own(params.pairs, blockIdx.x);
    if (threadIdx.x < own.tile.count) segments.pairs[threadIdx.x] = own.member.pair;
    const int slot = own.slot(params);
    return find_segments(segments, {slot < adapters.slots ? slot : -1}, own.tile.count);
  }
  const std::int64_t id = load_id(adapters.ids, blockIdx.x / params.pairs.choices);
  const TokenTile tile = tile_of_pair(params.pairs, blockIdx.x);
  const int slot = tile.count > 0 ? adapters.slot(id, tile.expert, params.pairs.experts) : -1;
  if (threadIdx.x == 0) {
    segments.pairs[0] = blockIdx.x;
    segments.slots[0] = slot;
    segments.sorted[0] = 0;
    segments.list[0] = {0, 1};
  }
  __syncthreads();  // all wait for that segment
  return slot >= 0 && slot < adapters.slots ? 1 : 0;
}

/// A warp's share of the products of 16 ranks and 8 pairs. A lane has `x` of pair g.
template <class T>
__device__ __forceinline__ Float4 multiply(const Params& params, const Item& item, const uint4* x) {
  constexpr int kAtOnce = kShrinkInputs / (kWarps * kQuadInputs);
  constexpr int kStride = kWarps * kQuadInputs / 8;
  const int pieces = static_cast<int>(a_stride(params.problem.k) / 8);
  const int begin = item.chunk * (params.shrunk.chunk_inputs / 8);
  const int end = min(begin + params.shrunk.chunk_inputs / 8, pieces);
  const int rank = lane_index() / 4;
  const uint4* a = reinterpret_cast<const uint4*>(item.a) + std::int64_t{rank} * pieces;
  Float4 sums = {};
#pragma unroll 1
  for (int first = begin + warp_index() * kQuadInputs / 8; first < end;
       first += kAtOnce * kStride) {
    uint4 inputs[kAtOnce] = {};
    uint4 upper[kAtOnce] = {};
    uint4 lower[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = first + i * kStride + lane_index() % 4;
      if (piece < end && rank < item.ranks) upper[i] = __ldcg(a + piece);
      if (piece < end && rank + 8 < item.ranks) lower[i] = __ldcg(a + (8U * pieces + piece));
      if (piece < end) inputs[i] = x[piece];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      mma<T>(sums.values, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, inputs[i].x,
             inputs[i].y);
      mma<T>(sums.values, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, inputs[i].z,
             inputs[i].w);
    }
  }
  return sums;
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 3)
    shrink_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& [sums, segments] = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = params.problem;
  int segment_count = params.settled ? list_segments(params, segments) : 0;
  if (threadIdx.x < 32) hand_over(params.go, [] {});
  wait_for_predecessor();
  if (!params.settled) segment_count = list_segments(params, segments);
  const int items = segment_count * params.shrunk.chunks * problem.adapters.slices *
                    ceil_div(problem.adapters.max_rank, kUnitRanks);
#pragma unroll 1
  for (int index = blockIdx.y; index < items; index += gridDim.y) {
    const Item item(params, segments, segment_count, index);
    if (item.ranks <= 0) continue;
    const int input = pair_of(segments, item.segment, lane_index() / 4) / params.pairs_per_input;
    sums[warp_index()][lane_index()] =
        multiply<T>(params, item, reinterpret_cast<const uint4*>(problem.x.row(input)));
    __syncthreads();  // the first four warps wait for all sums
    // A thread has element threadIdx.x % 4 of lane threadIdx.x / 4.
    const int member = threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    const int rank = threadIdx.x / 16 + threadIdx.x % 4 / 2 * 8;
    if (threadIdx.x < 128 && member < item.segment.count &&
        rank < round_up(item.ranks, kFactorPadding)) {
      float sum = 0.0F;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][threadIdx.x / 4][threadIdx.x % 4];
      // An infinite input times the zeros past the rank is no 0.
      params.shrunk.of(pair_of(segments, item.segment, member), item.slice,
                       item.chunk)[item.first_rank + rank] = rank < item.ranks ? sum : 0.0F;
    }
    __syncthreads();  // the next item waits for those reads
  }
}

}  // namespace

void launch_shrink(const Params& params, dim3 grid, Stream stream) {
  const bool half = params.problem.x.dtype == DType::kFloat16;
  launch(half ? shrink_kernel<Half> : shrink_kernel<BFloat16>,
         {grid, 32 * kWarps, sizeof(Shared), true}, params, stream);
}

}  // namespace linfuse::cuda::sm80
