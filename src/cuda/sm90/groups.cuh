// A math warp's way along the scales and zero points of its 16 rows. It copies them itself, a piece
// ahead, as TMA is slow on rows so short.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/sm90/tile.cuh"

namespace linfuse::cuda::sm90 {

/// For a format without groups, it does nothing.
template <WeightFormat F>
class GroupCursor {
  static constexpr int kRows = 16;

 public:
  /// `warp` counts the math warps.
  __device__ __forceinline__ GroupCursor(const GemmParams& params, Header& header, int warp)
      : params_(params),
        warp_(warp),
        windows_(shared_address(&header) + params.tables_offset + warp * kWarpTableBytes) {}

  /// Fetches the first piece of the tile at `place`, if there is one.
  __device__ __forceinline__ void prepare(const Scheduler auto& place) {
    if constexpr (kIsGrouped<F>) {
      wait_for_pieces();  // one past the last tile's end may be on its way
      if (!place.has_work()) return;
      const Tile tile(params_, place.work());
      row_ = tile.weight_row(min(tile.row(place_of(params_, warp_, lane_index() % kRows)),
                                 static_cast<int>(params_.problem.n) - 1));
      place_ =
          tile.first_stage * (params_.geometry.panels * kPanelBytes / sizeof(typename F::Operand));
      fetch(0);
    }
  }

  /// Gives `format` the first group of the tile.
  __device__ __forceinline__ void begin(F& format) {
    if constexpr (kIsGrouped<F>) {
      turn();
      read(format, place_);
    }
  }

  /// Gives it that of the inputs after the stage's first `done`, of `kStageInputs`.
  template <int kStageInputs>
  __device__ __forceinline__ void advance(F& format, int done) {
    if constexpr (kIsGrouped<F>) {
      if (done < kStageInputs) {
        if (done % F::kSpan == 0) read(format, place_ + done);
        return;
      }
      place_ += kStageInputs;
      if (starts_piece()) [[unlikely]]
        turn();
      read(format, place_);
    }
  }

  /// These two take the place of those where a stage is one group, whose sums are scaled.
  __device__ __forceinline__ void begin_stages() const {
    if (kIsGrouped<F> && !starts_piece()) turn();
  }

  __device__ __forceinline__ void read_stage(F& format) {
    if constexpr (kIsGrouped<F>) {
      if (starts_piece()) [[unlikely]]
        turn();
      read(format, place_);
      place_ += kInputGroup;
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool starts_piece() const {
    return (place_ & ((16 << params_.tables.scales.place_shift) - 1)) == 0;
  }

  /// Where a piece of scales starts, which is no less often than one of zero points.
  __device__ __forceinline__ void turn() const {
    wait_for_pieces();
    fetch(16);
  }

  __device__ __forceinline__ static void wait_for_pieces() {
    wait_for_copies();
    __syncwarp();  // each lane waits for the others' copies, and for their reads of the last piece
  }

  /// Half of the lanes copy scales, and the others zero points.
  __device__ __forceinline__ void fetch(int bytes_ahead) const {
    const GroupWindow& window = lane_index() < kRows ? params_.tables.scales : params_.tables.zeros;
    const int byte = window.piece_of(place_) + bytes_ahead;
    copy_async<true>(windows_ + lane_index() * kWindowBytes + (byte & 16),
                     window.table + std::int64_t{row_} * window.row_bytes + byte, window.bytes,
                     byte >= window.row_bytes);
  }

  __device__ __forceinline__ void read(F& format, unsigned place) const {
    const GroupTables& tables = params_.tables;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const SharedAddress scales = windows_ + (lane_index() / 4 + 8 * row) * kWindowBytes;
      format.read_scale(row, tables, scales + tables.scales.byte_of(place));
      if constexpr (F::Codes::kHasZeros) {
        format.read_zero(row, tables, scales + kRows * kWindowBytes + tables.zeros.byte_of(place));
      }
    }
  }

  const GemmParams& params_;
  int warp_;
  SharedAddress windows_;
  int row_ = 0;
  unsigned place_ = 0;
};

}  // namespace linfuse::cuda::sm90
