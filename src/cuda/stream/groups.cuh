// The windows of scales and zero points in a stage. Each is pieces of 16 bytes, [piece][row], which
// spreads a warp's reads over the banks, and the zero points' follows the scales'.
#pragma once

#include "cuda/common/prologue.h"
#include "cuda/common/warp.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/formats/group_tables.h"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/stream/geometry.h"
#include "cuda/stream/tile_rows.cuh"

namespace linfuse::cuda::stream {

/// The inputs that one math warp multiplies in a stage.
template <WeightFormat F, Geometry kGeometry>
inline constexpr unsigned kWarpInputs = kGeometry.warp_bytes* F::kSteps /
                                        sizeof(typename F::Operand);

/// The input warp copies the scales of x, where each math warp has one group of a stage.
template <Geometry kGeometry>
__device__ __forceinline__ void copy_input_scales(const Problem& problem, SharedAddress to,
                                                  int index) {
  static_assert(kGeometry.warp_bytes == kInputGroup);
  constexpr int kPieces = kGroupScaleBytes / 16;
  const int group = index * kGeometry.k_warps + lane_index() / kPieces;
  const Rows& scales = problem.base.scales;
  copy_async(
      to + 16 * lane_index(),
      static_cast<const float*>(scales.data) + group * scales.stride + lane_index() % kPieces * 4,
      lane_index() < kGeometry.k_warps * kPieces,
      group * kInputGroup >= static_cast<int>(problem.k));
}

/// One weight thread's share of filling a window.
template <Geometry kGeometry>
class WindowCopier {
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kPasses = ceil_div(kRows, kWeightThreads);

 public:
  __device__ __forceinline__ WindowCopier(const GroupWindow& window, const TileRows& rows)
      : window_(window) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      starts_[pass] = window.table + std::int64_t{rows.row(index(pass))} * window.row_bytes;
    }
  }

  __device__ __forceinline__ void copy(SharedAddress to, unsigned first_place) const {
    if (window_.bytes == 0 || index(0) >= kRows) return;
    const int first = window_.piece_of(first_place);
    int done = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_async<true>(to + done * kRows + 16 * index(pass), starts_[pass] + first + done, 1,
                         first + done >= window_.row_bytes);
      }
    } while ((done += 16) < window_.bytes);
  }

 private:
  __device__ __forceinline__ static int index(int pass) {
    return threadIdx.x % kWeightThreads + pass * kWeightThreads;
  }

  const GroupWindow& window_;
  const std::byte* starts_[kPasses];
};

/// How a mainloop reads groups: once in `kInputs`, and with or without zero points.
template <int kInputs, bool kWithZeros>
struct GroupReading {
  static constexpr int kSteps = kInputs / 16;
  static constexpr bool kZeros = kWithZeros;
};

/// Calls `visit(reading)` with the cheapest that suits the weight.
template <WeightFormat F, class Visit>
__device__ __forceinline__ auto with_reading(const WeightData& weight, const Visit& visit) {
  if constexpr (kHasOnlyShortGroups<F>) {
    return visit(GroupReading<F::kSpan, false>{});
  } else if constexpr (kIsGrouped<F>) {
    if constexpr (F::kSpan < kLongGroup) {
      if (weight.group_size < kLongGroup) return visit(GroupReading<F::kSpan, true>{});
      return visit(GroupReading<kLongGroup, true>{});
    } else {
      return visit(GroupReading<kLongGroup, F::Codes::kHasZeros>{});
    }
  } else {
    return visit(GroupReading<kLongGroup, false>{});
  }
}

/// A math thread's view of one stage's windows.
template <Geometry kGeometry, class Reading>
struct StageGroups {
  static constexpr int kSteps = Reading::kSteps;

  const GroupTables& tables;
  SharedAddress first_row;
  unsigned first_place;
  SharedAddress input_scales;  ///< this thread's first, if x has groups

  /// Adds a warp's sums of a stage, which are one group of W and of x.
  template <WeightFormat F, int kTiles>
  __device__ __forceinline__ void add_scaled(float (&sums)[kTiles][4],
                                             const float (&of_group)[kTiles][4],
                                             const F& format) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      format.add_scaled(sums[t], of_group[t],
                        shared_at<float2>(input_scales + 4 * scale_place(8 * t)));
    }
  }

  /// Gives the formats of a warp's row tiles the next group, if one may start at `step`.
  template <WeightFormat F>
  __device__ __forceinline__ void update(F (&formats)[kGeometry.row_tiles], int step) const {
    if constexpr (kIsGrouped<F>) {
      if (step % kSteps != 0) return;
      const unsigned place = first_place + 16 * step;
      const SharedAddress scale = first_row + offset_of(tables.scales, place);
      int zeros = 0;
      if constexpr (Reading::kZeros) {
        zeros = F::has_zeros(tables) ? tables.scales.bytes * kGeometry.rows() : 0;
      }
      const SharedAddress zero = first_row + zeros + offset_of(tables.zeros, place);
#pragma unroll
      for (int i = 0; i < 2 * kGeometry.row_tiles; ++i) {
        formats[i / 2].read_scale(i % 2, tables, scale + 8 * i * 16);
        if constexpr (Reading::kZeros) formats[i / 2].read_zero(i % 2, tables, zero + 8 * i * 16);
      }
    }
  }

 private:
  __device__ __forceinline__ static unsigned offset_of(const GroupWindow& window, unsigned place) {
    const unsigned byte = window.byte_of(place);
    return (byte & ~15U) * (kGeometry.rows() - 1) + byte;
  }
};

}  // namespace linfuse::cuda::stream
