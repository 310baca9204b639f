// One warp's part of the expand: a group of tokens, and a run of columns in one slice.
//
// Operands go from global memory straight to fragments. The tokens are the 16-row operand, and
// columns and ranks are permuted so that a thread's are neighbours: column c of `mma` tile i is
// 32 (i / 4) + 8 (c / 2) + 2 (i % 4) + c % 2 of its chunk.
#pragma once

#include "cuda/prefill/routing.cuh"
#include "cuda/prefill/shrunk.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::prefill {

inline constexpr int kExpandGroupShift = 4;
inline constexpr int kChunkColumns = 64;

struct ExpandParams {
  Problem problem;
  Shrunk shrunk;
  Windows windows;
  /// Whether the output is of x's type, with rows aligned to 16 bytes.
  bool aligned;
};

template <class T>
class ExpandRun {
  static constexpr int kTiles = kChunkColumns / 8;
  static constexpr int kPrefetchColumns = 2 * kChunkColumns;
  using Sums = float[kTiles][4];

 public:
  __device__ __forceinline__ ExpandRun(const ExpandParams& params, const Routing& routing,
                                       Group group, int slice, const SliceRows& rows)
      : params_(params),
        entry_(entry_of(params.problem.adapters, group.id, slice)),
        b_(rows.in_plane(entry_.b, 0, 0)),
        plane_bytes_(rows.in_plane(entry_.b, 1, 0) - b_),
        b_ranks_(entry_.b != nullptr ? entry_.rank : 0),
        prefetches_b_(b_ranks_ > 16 || group.count < 1 << kExpandGroupShift) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int member = lane_index() / 4 + 8 * half;
      const std::int64_t token = first_token_of(params.windows) +
                                 routing.tokens[group.first + min(member, group.count - 1)];
      has_token_[half] = member < group.count;
      out_[half] = params.problem.out.row(token);
      shrunk_[half] = params.shrunk.at(token, slice, 0);
    }
  }

  __device__ __forceinline__ void run(int begin, int end) const {
    if (entry_.rank == 0) return;
    const bool vectors = params_.aligned && (begin | end) % 8 == 0;
    if (vectors) {
      prefetch_output(begin, end);
      prefetch_b(begin, end);
    }
    wait_for_predecessor();
    if (vectors) {
      add_vectors(begin, end);
    } else {
      add_elements(begin, end);
    }
  }

 private:
  __device__ __forceinline__ void add_vectors(int begin, int end) const {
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
      multiply<true>(sums, chunk, end);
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

  /// For any type and alignment.
  __device__ __forceinline__ void add_elements(int begin, int end) const {
    const DType dtype = params_.problem.out.dtype;
#pragma unroll 1
    for (int chunk = begin; chunk < end; chunk += kChunkColumns) {
      Sums sums = {};
      multiply<false>(sums, chunk, end);
#pragma unroll 1
      for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = chunk + first_column_of(tile) + lane_index() % 4 * 8 + i % 2;
          if (has_token_[i / 2] && column < end) {
            std::byte* row = out_[i / 2];
            store_float(row, dtype, column, load_float(row, dtype, column) + sums[0][i]);
          }
          // The next tile moves to the front, so that the loop can stay rolled.
#pragma unroll
          for (int later = 1; later < kTiles; ++later) sums[later - 1][i] = sums[later][i];
        }
      }
    }
  }

  /// If `kInEights`, every 8 columns of the chunk lie on one side of `end`.
  template <bool kInEights>
  __device__ __forceinline__ void multiply(Sums& sums, int chunk, int end) const {
    // Each step waits for its loads, so larger ranks take twice as many at a time.
    if (entry_.rank <= 16) return multiply_ranks<uint2, kInEights>(sums, 0, chunk, end);
#pragma unroll 1
    for (int first_rank = 0; first_rank < entry_.rank; first_rank += 32) {
      multiply_ranks<uint4, kInEights>(sums, first_rank, chunk, end);
    }
  }

  /// Each lane of a quad takes one `Vector` of the ranks.
  template <class Vector, bool kInEights>
  __device__ __forceinline__ void multiply_ranks(Sums& sums, int first_rank, int chunk,
                                                 int end) const {
    const unsigned rank = first_rank + lane_index() % 4 * (sizeof(Vector) / 2);
    const int plane = rank / kPlaneRanks;
    const int row = chunk + lane_index() / 8 * 8 + lane_index() / 4 % 2;
    const std::byte* source =
        opaque(b_ + plane * plane_bytes_ + std::int64_t{row} * 16 + rank % kPlaneRanks * 2);
    Vector b[kTiles] = {};
    Vector a[2] = {};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (plane * kPlaneRanks < b_ranks_ &&
          row + first_column_of(kInEights ? i / 4 * 4 : i) < end) {
        b[i] = __ldg(reinterpret_cast<const Vector*>(source + 16 * first_column_of(i)));
      }
    }
    if (plane * kPlaneRanks < entry_.rank) {
      a[0] = *reinterpret_cast<const Vector*>(shrunk_[0] + rank);
      a[1] = *reinterpret_cast<const Vector*>(shrunk_[1] + rank);
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      mma<T>(sums[i], {a[0].x, a[1].x, a[0].y, a[1].y}, b[i].x, b[i].y);
      if constexpr (std::is_same_v<Vector, uint4>) {
        mma<T>(sums[i], {a[0].z, a[1].z, a[0].w, a[1].w}, b[i].z, b[i].w);
      }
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
    const std::byte* line = b_ + lane / 16 * plane_bytes_ + std::int64_t{row} * 16;
#pragma unroll 1
    for (int rank = lane / 16 * kPlaneRanks; rank < b_ranks_ && row < end; rank += 16) {
      prefetch_to_l2(line);
      line += 2 * plane_bytes_;
    }
  }

  __device__ __forceinline__ static constexpr int first_column_of(int tile) {
    return tile / 4 * 32 + tile % 4 * 2;
  }

  const ExpandParams& params_;
  SliceEntry entry_;
  /// Where W's row 0 would lie in the first plane.
  const std::byte* b_;
  std::int64_t plane_bytes_;
  int b_ranks_;
  /// A full group likely shares B with others, and a single step's arrives with the output.
  bool prefetches_b_;

  // Of rows g and g + 8. One past the end of the group stands in for its last token.
  bool has_token_[2];
  std::byte* out_[2];
  const std::uint16_t* shrunk_[2];
};

}  // namespace linfuse::cuda::prefill
