// One warp's part of the expand: a segment of tokens, and a run of columns in one slice.
//
// Operands go from global memory straight to fragments, with the tokens as the 16-row operand. To
// write whole vectors, a chunk's columns are permuted so that a thread's are neighbours: column c
// of `mma` tile i is then 32 (i / 4) + 8 (c / 2) + 2 (i % 4) + c % 2.
#pragma once

#include "cuda/lora/segmented/routing.cuh"
#include "cuda/lora/segmented/shrunk.h"
#include "cuda/lora/segmented/spilled.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::lora::segmented {

inline constexpr int kExpandSegmentShift = 4;
inline constexpr int kChunkColumns = 64;

struct ExpandParams {
  Problem problem;
  Shrunk shrunk;
  Windows windows;
  /// Whether the output is of x's type, with rows aligned to 16 bytes.
  bool aligned;
};

/// A whole warp asks, once the shrink has ended.
template <class T>
__device__ __forceinline__ bool window_has_spilled(const ExpandParams& params) {
  return kMaySpill<T> && __any_sync(kAllLanes, load_spill_flags(params.shrunk, blockIdx.y) != 0);
}

/// It leaves a window with spilled values alone.
template <class T>
class ExpandRun {
  static constexpr int kTiles = kChunkColumns / 8;
  static constexpr int kPrefetchColumns = 2 * kChunkColumns;
  using Sums = float[kTiles][4];
  /// The first steps of 16 ranks of the shrunk tokens stay in registers.
  static constexpr int kHeldSteps = 4;
  using Held = std::uint32_t[kHeldSteps][4];

 public:
  __device__ __forceinline__ ExpandRun(const ExpandParams& params, const Routing& routing,
                                       Segment segment, int slice, const SliceRows& rows)
      : params_(params),
        slice_(slice),
        entry_(entry_of(params.problem.adapters, segment.id, slice)),
        b_(rows.in_plane(entry_.b, 0, 0)),
        plane_rows_((rows.in_plane(entry_.b, 1, 0) - b_) / 16),
        b_ranks_(entry_.b != nullptr ? entry_.rank : 0),
        prefetches_b_(b_ranks_ > 16 || segment.count < 1 << kExpandSegmentShift) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int member = lane_index() / 4 + 8 * half;
      const int token = first_token_of(params.windows) +
                        routing.tokens[segment.first + min(member, segment.count - 1)];
      has_token_[half] = member < segment.count;
      out_[half] = params.problem.out.row(token);
      tokens_[half] = token;
    }
  }

  __device__ __forceinline__ void run(int begin, int end) const {
    if (entry_.rank == 0) return;
    const bool vectors = params_.aligned && (begin | end) % 8 == 0 && !entry_.adjusted;
    if (vectors) {
      prefetch_output(begin, end);
      prefetch_b(begin, end);
    }
    wait_for_predecessor();
    if (window_has_spilled<T>(params_)) return;
    if (vectors && entry_.rank <= 16) {
      std::uint32_t a[4];
      load_permuted(a);
      add_vectors(begin, end,
                  [&](Sums& sums, int chunk) { multiply_permuted(sums, a, chunk, end); });
      return;
    }
    Held held;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load_in_order(held[step], 16 * step);
    if (!vectors) return add_elements(held, begin, end);
    add_vectors(begin, end, [&](Sums& sums, int chunk) {
      multiply_all_ranks(sums, held, chunk, end);
      permute(sums);
    });
  }

 private:
  /// `multiply(sums, chunk)` gives permuted sums.
  template <class Multiply>
  __device__ __forceinline__ void add_vectors(int begin, int end, const Multiply& multiply) const {
#pragma unroll 1
    for (int chunk = begin; chunk < end; chunk += kChunkColumns) {
      const int column = chunk + lane_index() % 4 * 8;
      const auto for_each_vector = [&](const auto& visit) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          auto* vector = reinterpret_cast<uint4*>(out_[i / 2] + 2 * column) + i % 2 * 4;
          if (has_token_[i / 2] && column + i % 2 * 32 < end) visit(i / 2, i % 2, *vector);
        }
      };
      uint4 before[2][2];
      for_each_vector([&](int half, int v, const uint4& vector) { before[half][v] = vector; });
      if ((chunk - begin) % kPrefetchColumns == 0) {
        prefetch_output(chunk + kPrefetchColumns, end);
        if (prefetches_b_) prefetch_b(chunk + kPrefetchColumns, end);
      }
      Sums sums = {};
      multiply(sums, chunk);
      for_each_vector([&](int half, int v, uint4& vector) {
        const auto add = [&](std::uint32_t pair, int tile) {
          const float2 old = unpack_pair<T>(pair);
          const float(&four)[4] = sums[4 * v + tile];
          return pack_pair<T>(old.x + four[2 * half], old.y + four[2 * half + 1]);
        };
        const uint4 old = before[half][v];
        vector = {add(old.x, 0), add(old.y, 1), add(old.z, 2), add(old.w, 3)};
      });
    }
  }

  /// For any type and alignment, and for an adapter with a gain or a bias.
  __device__ __forceinline__ void add_elements(const Held& held, int begin, int end) const {
    const DType dtype = params_.problem.out.dtype;
#pragma unroll 1
    for (int chunk = begin; chunk < end; chunk += kChunkColumns) {
      Sums sums = {};
      multiply_all_ranks(sums, held, chunk, end);
#pragma unroll 1
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = chunk + 8 * tile + lane_index() % 4 * 2 + i % 2;
          if (has_token_[i / 2] && column < end) {
            std::byte* row = out_[i / 2];
            store_float(row, dtype, column,
                        adjusted(load_float(row, dtype, column) + sums[0][i], column));
          }
          // The next tile moves to the front, so that the loop can stay rolled.
#pragma unroll
          for (int later = 1; later < kTiles; ++later) sums[later - 1][i] = sums[later][i];
        }
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ float adjusted(float value, int column) const {
    if (!entry_.adjusted) return value;
    const Adjustment* adjustment =
        adjustment_at(entry_, column - SliceRows(params_.problem.adapters, slice_).end);
    return adjustment->gain * value + adjustment->bias;
  }

  __device__ __forceinline__ void multiply_all_ranks(Sums& sums, const Held& held, int chunk,
                                                     int end) const {
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step >= 2 && 16 * step >= entry_.rank) break;
      multiply_in_order(sums, held[step], 16 * step, chunk, end);
    }
#pragma unroll 1
    for (int first_rank = 16 * kHeldSteps; first_rank < entry_.rank; first_rank += 16) {
      std::uint32_t a[4];
      load_in_order(a, first_rank);
      multiply_in_order(sums, a, first_rank, chunk, end);
    }
  }

  /// One step of ranks, of which each lane of a quad has four neighbours.
  __device__ __forceinline__ void multiply_permuted(Sums& sums, const std::uint32_t (&a)[4],
                                                    int chunk, int end) const {
    const int plane = lane_index() % 4 / 2;
    const int row = chunk + lane_index() / 8 * 8 + lane_index() / 4 % 2;
    const auto* source =
        reinterpret_cast<const uint2*>(opaque(b_at(plane, row) + lane_index() % 2 * 8));
    uint2 b[kTiles] = {};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const bool has_row = row + i / 4 * 32 < end;
      if (plane * kPlaneRanks < b_ranks_ && has_row) b[i] = __ldg(source + 2 * first_column_of(i));
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) mma<T>(sums[i], a, b[i].x, b[i].y);
  }

  /// Reads whole lines of B, which over several steps saves L1 more than `permute` costs it.
  __device__ __forceinline__ void multiply_in_order(Sums& sums, const std::uint32_t (&a)[4],
                                                    int first_rank, int chunk, int end) const {
    std::uint32_t b[kTiles][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int plane = first_rank / kPlaneRanks + half;
      const auto* source =
          reinterpret_cast<const std::uint32_t*>(opaque(b_at(plane, chunk) + 4 * lane_index()));
      const int rows = plane * kPlaneRanks < b_ranks_ ? end - chunk - lane_index() / 4 : 0;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        if (8 * i < rows) b[i][half] = __ldg(source + 32 * i);
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) mma<T>(sums[i], a, b[i][0], b[i][1]);
  }

  /// Transposes each four tiles with the four lanes of a quad.
  __device__ __forceinline__ static void permute(Sums& sums) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = (lane_index() & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        if ((i / 4 & bit) != 0) continue;
        float& low = sums[i / 4][i % 4];
        float& high = sums[i / 4 + bit][i % 4];
        const float received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }

  __device__ __forceinline__ void load_permuted(std::uint32_t (&a)[4]) const {
    const bool has_plane = lane_index() % 4 / 2 * kPlaneRanks < entry_.rank;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* four = reinterpret_cast<const uint2*>(shrunk_at(half, lane_index() % 4 * 4));
      const uint2 ranks = has_plane ? *four : uint2{};
      a[half] = ranks.x;
      a[half + 2] = ranks.y;
    }
  }

  __device__ __forceinline__ void load_in_order(std::uint32_t (&a)[4], int first_rank) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int plane_start = first_rank + i / 2 * kPlaneRanks;
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(shrunk_at(i % 2, plane_start));
      a[i] = plane_start < entry_.rank ? pairs[lane_index() % 4] : 0;
    }
  }

  /// Registers alone cannot keep enough loads in flight.
  __device__ __forceinline__ void prefetch_output(int first, int end) const {
    const int lane = lane_index();
    const int column = first + lane % 2 * kChunkColumns;
    const bool lower = lane % 4 >= 2;
    if (column < end) prefetch_to_l2((lower ? out_[1] : out_[0]) + 2 * column);
  }

  __device__ __forceinline__ void prefetch_b(int first, int end) const {
    const int lane = lane_index();
    const int row = first + lane % 16 * 8;
#pragma unroll 1
    for (int plane = lane / 16; plane * kPlaneRanks < b_ranks_ && row < end; plane += 2) {
      prefetch_to_l2(b_at(plane, row));
    }
  }

  [[nodiscard]] __device__ __forceinline__ const std::uint16_t* shrunk_at(int half,
                                                                          int rank) const {
    return params_.shrunk.at(tokens_[half], slice_, rank);
  }

  [[nodiscard]] __device__ __forceinline__ const std::byte* b_at(int plane, int row) const {
    return b_ + 16 * (std::int64_t{plane} * plane_rows_ + row);
  }

  __device__ __forceinline__ static constexpr int first_column_of(int tile) {
    return tile / 4 * 32 + tile % 4 * 2;
  }

  const ExpandParams& params_;
  int slice_;
  SliceEntry entry_;
  /// Where W's row 0 would lie in the first plane.
  const std::byte* b_;
  int plane_rows_;
  int b_ranks_;
  /// A full segment likely shares B with others, and a single step's arrives with the output.
  bool prefetches_b_;

  // Of rows g and g + 8. One past the end of the segment stands in for its last token.
  bool has_token_[2];
  std::byte* out_[2];
  int tokens_[2];
};

}  // namespace linfuse::cuda::lora::segmented
