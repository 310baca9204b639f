// The work of a finish block: some output columns of one segment of tokens, a pass at a time.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/lora/small_batch/finish.h"

namespace linfuse::cuda::lora::small_batch {

inline constexpr int kOutputThreads = 256;
/// In a pass, each of those owns this many runs of four columns of one token.
inline constexpr int kThreadQuads = 2;
inline constexpr int kGatherThreads = 96;
/// The last warp routes, and then copies B.
inline constexpr int kFinishThreads = kOutputThreads + kGatherThreads + 32;
inline constexpr int kMaxBStages = 6;
/// Passes are multiples of the rows of an `mma`.
inline constexpr int kColumnStep = 16;
/// These put the tokens of an `mma` in different banks.
inline constexpr int kShrunkSkew = 8;
inline constexpr int kDeltaSkew = 4;

struct Share {
  int segment;
  int begin;
  int end;
  int usual_width;
  int pass_columns;
  int pass_rows;
  int threads_per_token_log2;
  int shrunk_pitch;
  int ring_offset;
  int stage_bytes;
  int stages;
};

/// The start of a block's shared memory. Then come x · Aᵀ, rounded, as [8 tokens][shrunk_pitch],
/// slice after slice in whole units, and the ring, whose stages are B as [plane][pass_rows][8].
struct alignas(128) FinishHeader {
  std::uint64_t full[kMaxBStages];
  std::uint64_t empty[kMaxBStages];
  std::uint64_t gathered;
  Routing routing;
  int slice_bounds[kMaxSlices + 1];
  Share share;
  /// The K chunks of x · Aᵀ if any value of it was spilled, and otherwise 0.
  int spilled_chunks;
  /// What the adapter adds, as [token][pass_rows + kDeltaSkew].
  alignas(16) float deltas[8 * kThreadQuads * kOutputThreads + kSegmentTokens * kDeltaSkew];
};

LINFUSE_SHARED constexpr int ring_offset(int shrunk_ranks) {
  return static_cast<int>(sizeof(FinishHeader)) + kSegmentTokens * (shrunk_ranks + kShrunkSkew) * 2;
}

/// Of B, for one output column.
LINFUSE_SHARED constexpr int column_bytes(int rank, bool gated) {
  return round_up(rank, kFactorPadding) * 2 * (gated ? 2 : 1);
}

__device__ __forceinline__ Share plan_passes(const FinishParams& params, const Segment& segment,
                                             int index, int begin, int end, int width) {
  const bool gated = params.problem.gated();
  Share share{index, begin, end, width};
  share.threads_per_token_log2 = __clz(segment.count - 1) - __clz(kOutputThreads - 1);
  share.shrunk_pitch = segment.units * kUnitRanks + kShrunkSkew;
  share.ring_offset = ring_offset(segment.units * kUnitRanks);
  const unsigned room = params.shared_bytes - share.ring_offset;
  const unsigned bytes = column_bytes(max(segment.largest_rank, 1), gated);
  // With two stages, B goes on arriving during a pass.
  const int fitting = max(room / (2 * kColumnStep * bytes), 1U) * kColumnStep;
  share.pass_columns = min(fitting, 4 * kThreadQuads << share.threads_per_token_log2);
  share.pass_rows = share.pass_columns * (gated ? 2 : 1);
  share.stage_bytes = share.pass_columns * bytes;
  share.stages = min(room / share.stage_bytes, kMaxBStages);
  return share;
}

/// One warp gives each segment blocks in proportion to its bytes, and this block its columns.
__device__ __forceinline__ void assign_share(FinishHeader& header, const FinishParams& params) {
  const Problem& problem = params.problem;
  const int lane = lane_index();
  const Segment& segment = header.routing.segments[lane];
  unsigned cost = 0;
  const bool base_is_done =
      !problem.has_base() || (header.routing.all_base && params.products.only_for_adapters());
  if (lane < header.routing.segment_count &&
      (segment.kind != SegmentKind::kBase || !base_is_done)) {
    cost = segment.count * (2 * params.products.splits + 2) + segment.largest_rank;
  }
  const unsigned spare = gridDim.y - __popc(__ballot_sync(kAllLanes, cost > 0));
  const unsigned total = __reduce_add_sync(kAllLanes, cost);
  const int blocks = cost > 0 ? 1 + spare * cost / total : 0;
  const int place = blockIdx.y - (inclusive_sum(blocks) - blocks);
  const bool mine = place >= 0 && place < blocks;
  if (mine) {
    const int columns = static_cast<int>(problem.columns());
    const int width = round_up(ceil_div<unsigned>(columns, blocks), kColumnStep);
    const int begin = min(place * width, columns);
    header.share = plan_passes(params, segment, lane, begin, min(begin + width, columns), width);
  }
  if (!__any_sync(kAllLanes, mine) && lane == 0) header.share = {};
}

/// Columns whose rows of W lie in one run, or in a run of gate rows and a run of up rows. No run
/// crosses from one slice into the next.
struct Strip {
  int begin;
  int end;
  int run_count;
  /// One run, of alternating gate and up rows.
  bool alternating;
  int first_rows[2];
  int slices[2];

  [[nodiscard]] __device__ __forceinline__ int run_rows(int columns) const {
    return alternating ? 2 * columns : columns;
  }
};

/// A block starts or ends at a slice's bound if one is close to its share's `edge`, as a second
/// strip would double its time.
template <bool kSliced>
__device__ __forceinline__ int edge_near(const Problem& problem, const FinishHeader& header,
                                         int edge) {
  if (!kSliced || edge == 0 || edge == problem.n) return edge;
  const int reach = header.share.usual_width / 2;
  int near = edge;
#pragma unroll
  for (int slice = 1; slice < kMaxSlices; ++slice) {
    const int bound = header.slice_bounds[slice];
    if (slice < problem.adapters.slices && bound >= edge - reach && bound < edge + reach)
      near = bound;
  }
  return near;
}

template <bool kSliced, class Visit>
__device__ __forceinline__ void for_each_strip(const Problem& problem, const FinishHeader& header,
                                               const Visit& visit) {
  const bool interleaved = problem.gate == Gate::kInterleaved;
  const int second_row = interleaved ? 1 : problem.gated() ? static_cast<int>(problem.n) / 2 : 0;
  const int end = edge_near<kSliced>(problem, header, header.share.end);
  for (int begin = edge_near<kSliced>(problem, header, header.share.begin); begin < end;) {
    Strip strip{begin, end};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int row = (interleaved ? 2 * begin : begin) + run * second_row;
      int slice = 0;
#pragma unroll 1
      while (row >= header.slice_bounds[slice + 1]) ++slice;
      const int rows_left = header.slice_bounds[slice + 1] - row;
      strip.end = min(strip.end, begin + (interleaved ? (rows_left + 1) / 2 : rows_left));
      strip.first_rows[run] = row;
      strip.slices[run] = slice;
    }
    // A slice that ends between a gate row and its up row leaves that column two runs of one row.
    strip.alternating = interleaved && strip.slices[0] == strip.slices[1];
    strip.run_count = problem.gated() && !strip.alternating ? 2 : 1;
    visit(strip);
    begin = strip.end;
  }
}

/// Calls `visit(first, columns)`, with `first` counted from the start of the strip.
template <class Visit>
__device__ __forceinline__ void for_each_pass(const Share& share, const Strip& strip,
                                              const Visit& visit) {
  const int columns = strip.end - strip.begin;
  const int step = share.pass_columns;
#pragma unroll 1
  for (int first = 0; first < columns; first += step) visit(first, min(step, columns - first));
}

}  // namespace linfuse::cuda::lora::small_batch
