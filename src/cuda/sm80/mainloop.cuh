// The base product of a tile. Every thread both copies and multiplies. Weights are the 16-row
// operand, and each warp has its own, so nothing is converted twice.
#pragma once

#include "cuda/common/prologue.h"
#include "cuda/common/warp.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

template <WeightFormat F, int kTokens>
inline constexpr Geometry kGeometryOf{kTokens, F::kSteps, kIsGrouped<F>, kHasInputGroups<F>};

/// Of a piece of 16 bytes among rows of `kBytes`. Any 8 rows put the same piece in different banks.
template <int kBytes>
__device__ __forceinline__ int swizzled(int row, int piece) {
  const int line = kBytes < 128 ? row * kBytes / 128 : row;
  return row * kBytes + 16 * (piece ^ line % std::min(kBytes / 16, 8));
}

template <WeightFormat F, int kTokens>
class Mainloop {
  using Operand = typename F::Operand;
  static constexpr Geometry kGeometry = kGeometryOf<F, kTokens>;
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kRowTiles = kGeometry.row_tiles();
  static constexpr int kStages = kGeometry.stages();
  static constexpr int kStageBytes = kGeometry.stage_bytes();
  static constexpr int kWeightBytes = kGeometry.weight_bytes();
  static constexpr int kInputBytes = kGeometry.input_bytes();
  static constexpr int kInputs = kGeometry.inputs();
  static constexpr int kInputOffset = kGeometry.input_offset();
  static constexpr int kScaleOffset = kGeometry.scale_offset();
  static constexpr int kZeroOffset = kGeometry.zero_offset();
  static constexpr int kChunkSteps = kChunkBytes / 32;
  static_assert(kStages >= 3);

 public:
  /// A warp's, in the layout of ptx/mma.cuh.
  using Sums = SumOf<Operand>[kRowTiles][kTokens / 8][4];

  /// `own_row` is the row of W, among all experts', at this thread's place in the tile.
  __device__ __forceinline__ Mainloop(const Params& params, const Header& header, int count,
                                      std::int64_t own_row)
      : params_(params),
        header_(header),
        stages_(shared_address(&header + 1)),
        count_(count),
        own_row_(own_row) {}

  /// The place of the first of this thread's rows. The others follow at steps of 8.
  __device__ __forceinline__ static int first_place() {
    return threadIdx.x / 32 * 16 * kRowTiles + lane_index() / 4;
  }

  /// Takes this block's split of K. The stages are free afterwards.
  __device__ __forceinline__ void run(Sums& sums, F (&formats)[kRowTiles]) const {
    const int all = ceil_div(params_.input_row_bytes, kInputBytes);
    const int each = ceil_div(all, params_.partials.splits);
    const int begin = blockIdx.y * each;
    const int end = min(begin + each, all);
    int filling = 0;
    int reading = 0;
#pragma unroll 1
    for (int index = begin - (kStages - 1); index < end; ++index) {
      if (index >= begin) {
        wait_for_copy_groups<kStages - 2>();
        __syncthreads();  // all wait for this stage's copies, and for the last one's readers
      }
      if (index + kStages - 1 < end) copy(stages_ + filling * kStageBytes, index + kStages - 1);
      commit_copies();
      filling = filling + 1 < kStages ? filling + 1 : 0;
      if (index < begin) continue;
      multiply(sums, formats, stages_ + reading * kStageBytes, index);
      reading = reading + 1 < kStages ? reading + 1 : 0;
    }
    __syncthreads();  // all wait for the last stage's readers
  }

 private:
  __device__ __forceinline__ void copy(SharedAddress stage, int index) const {
    copy_rows<kRows, kWeightBytes, true>(stage, header_.weights, kRows, index,
                                         params_.weight_row_bytes);
    copy_rows<kTokens, kInputBytes, false>(stage + kInputOffset, header_.inputs, count_, index,
                                           params_.input_row_bytes);
    if constexpr (kIsGrouped<F>) {
      copy_window(stage + kScaleOffset, params_.tables.scales, index);
      if (F::Codes::kHasZeros) copy_window(stage + kZeroOffset, params_.tables.zeros, index);
    }
    if (kHasInputGroups<F> && threadIdx.x < count_) {
      const Rows& scales = params_.problem.base.scales;
      const int input = header_.pairs[threadIdx.x] / params_.pairs_per_base_input;
      copy_word_async(
          stage + kZeroOffset + 4 * threadIdx.x,
          static_cast<const float*>(scales.data) + index * scales.stride + scale_place(input));
    }
  }

  /// Rows past `count` keep what they held, and their sums are dropped. Past a row's end are zeros.
  template <int kCount, int kBytes, bool kReadAhead>
  __device__ __forceinline__ static void copy_rows(SharedAddress to, const std::byte* const* rows,
                                                   int count, int index, int row_bytes) {
    constexpr int kPieces = kBytes / 16;
    const int piece = threadIdx.x % kPieces;
    const int byte = index * kBytes + 16 * piece;
#pragma unroll
    for (int first = 0; first < kCount; first += kThreads / kPieces) {
      const int row = first + threadIdx.x / kPieces;
      copy_async<kReadAhead>(to + swizzled<kBytes>(row, piece), rows[row] + byte, row < count,
                             byte >= row_bytes);
    }
  }

  /// As [piece][row], which spreads a warp's reads over the banks.
  __device__ __forceinline__ void copy_window(SharedAddress to, const GroupWindow& window,
                                              int index) const {
    if (threadIdx.x >= kRows) return;
    const int first = window.piece_of(index * kInputs);
#pragma unroll 1
    for (int done = 0; done < window.bytes; done += 16) {
      copy_async<true>(to + done * kRows + 16 * threadIdx.x,
                       window.table + own_row_ * window.row_bytes + first + done, 1,
                       first + done >= window.row_bytes);
    }
  }

  __device__ __forceinline__ void read_groups(F (&formats)[kRowTiles], SharedAddress stage,
                                              unsigned input) const {
    const GroupTables& tables = params_.tables;
    const auto address = [&](const GroupWindow& window, int offset) {
      const unsigned byte = window.byte_of(input);
      return stage + offset + (byte & ~15U) * (kRows - 1) + byte + 16 * first_place();
    };
    const SharedAddress scales = address(tables.scales, kScaleOffset);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      formats[i / 2].read_scale(i % 2, tables, scales + 8 * 16 * i);
      if constexpr (F::Codes::kHasZeros) {
        const SharedAddress zeros =
            F::has_zeros(tables) ? address(tables.zeros, kZeroOffset) : scales & ~1U;
        formats[i / 2].read_zero(i % 2, tables, zeros + 8 * 16 * i);
      }
    }
  }

  __device__ __forceinline__ void multiply(Sums& sums, F (&formats)[kRowTiles], SharedAddress stage,
                                           int index) const {
    const int lane = lane_index();
    const int weight_row = threadIdx.x / 32 * 16 * kRowTiles + lane % 16;
#pragma unroll
    for (int chunk = 0; chunk < kInputBytes / kChunkBytes; ++chunk) {
      std::uint32_t a[kChunkSteps][kRowTiles][4];
      std::uint32_t packed[kRowTiles][4];
#pragma unroll
      for (int own = 0; own < kChunkSteps; ++own) {
        const int step = chunk * kChunkSteps + own;
        if constexpr (kIsGrouped<F>) {
          const int input = step * 32 / sizeof(Operand);
          if (input % F::kSpan == 0) read_groups(formats, stage, index * kInputs + input);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          if (step % F::kSteps == 0) {
            const int piece = step / F::kSteps * 2 + lane / 16;
            load_matrices(packed[r], stage + swizzled<kWeightBytes>(weight_row + 16 * r, piece));
          }
          formats[r].fragment(a[own][r], packed[r], step % F::kSteps);
        }
      }
#pragma unroll
      for (int t = 0; t < kTokens / 8; ++t) {
        if (t > 0 && t % 4 == 0 && 8 * t >= count_) break;
        multiply_eight_tokens(sums, formats, a, stage, chunk, t);
      }
    }
  }

  __device__ __forceinline__ void multiply_eight_tokens(
      Sums& sums, const F (&formats)[kRowTiles],
      const std::uint32_t (&a)[kChunkSteps][kRowTiles][4], SharedAddress stage, int chunk,
      int t) const {
    const int lane = lane_index();
    std::uint32_t x[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = 8 * chunk + 4 * half + lane / 8;
      load_matrices(x[half], stage + kInputOffset + swizzled<kInputBytes>(8 * t + lane % 8, piece));
    }
    SumOf<Operand> of_group[kRowTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kChunkSteps * kRowTiles; ++i) {
      const int step = i / kRowTiles;
      const int r = i % kRowTiles;
      mma<Operand>(kHasInputGroups<F> ? of_group[r] : sums[r][t], a[step][r],
                   x[step / 2][step % 2 * 2], x[step / 2][step % 2 * 2 + 1]);
    }
    if constexpr (kHasInputGroups<F>) {
      const auto scales = shared_at<float2>(stage + kZeroOffset + 4 * (8 * t + lane % 4 * 2));
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) formats[r].add_scaled(sums[r][t], of_group[r], scales);
    }
  }

  const Params& params_;
  const Header& header_;
  SharedAddress stages_;
  int count_;
  std::int64_t own_row_;
};

}  // namespace linfuse::cuda::sm80
