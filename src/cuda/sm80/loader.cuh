// The copies into a block's stages, which run ahead of its products from one tile into the next.
#pragma once

#include "cuda/common/prologue.h"
#include "cuda/common/swizzle.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/sm80/params.h"
#include "cuda/sm80/tile_rows.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {

template <WeightFormat F, int kShape>
inline constexpr Geometry kGeometryOf{kShapes[kShape], F::kSteps, kIsGrouped<F>,
                                      kHasInputGroups<F>};

/// `address`, so many rows and pieces further on. Neither number shares a bit with the one that it
/// is added to, so the swizzle is the same for every thread.
template <int kBytes>
__device__ __forceinline__ SharedAddress moved(SharedAddress address, int rows, int pieces) {
  const int step = swizzled<kBytes>(rows, pieces);
  return (address ^ (step & 127)) + (step & ~127);
}

/// A block's tiles of rows, and its split of K in stages.
struct Work {
  TokenTile tokens;
  int first_tile;
  int end_tile;
  int first_stage;
  int end_stage;
};

/// A place in the rings of stages and of windows. The copies and the products each have one.
template <int kStageBytes>
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Params& params, const Header& header, const Work& work)
      : params_(params),
        work_(work),
        stages_(shared_address(&header + 1)),
        index_(work.first_stage) {}

  /// Of the stage along K.
  [[nodiscard]] __device__ __forceinline__ int index() const { return index_; }
  [[nodiscard]] __device__ __forceinline__ SharedAddress stage() const { return stages_ + stage_; }
  /// As [piece][row], which spreads a warp's reads over the banks. The zero points' follows.
  [[nodiscard]] __device__ __forceinline__ SharedAddress window() const {
    return stages_ + params_.stages_bytes + window_;
  }
  [[nodiscard]] __device__ __forceinline__ bool starts_tile() const {
    return index_ == work_.first_stage;
  }
  [[nodiscard]] __device__ __forceinline__ bool starts_window() const {
    return starts_tile() || (index_ & params_.window_mask) == 0;
  }

  __device__ __forceinline__ void advance() {
    index_ = index_ + 1 < work_.end_stage ? index_ + 1 : work_.first_stage;
    stage_ = stage_ + kStageBytes < params_.stages_bytes ? stage_ + kStageBytes : 0;
    if (!starts_window()) return;
    window_ += params_.window_bytes;
    if (window_ == params_.windows_bytes) window_ = 0;
  }

 private:
  const Params& params_;
  const Work& work_;
  SharedAddress stages_;
  int index_;
  int stage_ = 0;
  int window_ = 0;
};

template <WeightFormat F, int kShape>
class Loader {
  static constexpr Geometry kGeometry = kGeometryOf<F, kShape>;
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kTokens = kGeometry.shape.tokens;
  static constexpr int kWeightBytes = kGeometry.weight_bytes();
  static constexpr int kInputBytes = kGeometry.input_bytes();
  static constexpr int kInputs = kGeometry.inputs();
  static constexpr int kInputOffset = kGeometry.input_offset();
  static constexpr int kInputScaleOffset = kGeometry.input_scale_offset();
  using Rows = TileRows<kRows>;
  static constexpr int kRowPieces = kWeightBytes / 16;
  static constexpr int kInputPieces = kInputBytes / 16;
  static constexpr int kPassTokens = kThreads / kInputPieces;
  static constexpr int kPassRows = 32 / kRowPieces;
  static constexpr int kPasses = Rows::kWarpRows / kPassRows;

 public:
  using Place = Cursor<kGeometry.stage_bytes()>;

  __device__ __forceinline__ Loader(const Params& params, const Header& header, const Work& work)
      : params_(params),
        header_(header),
        work_(work),
        place_(params, header, work),
        tile_(work.first_tile),
        weight_offset_(opaque(swizzled<kWeightBytes>(Rows::in_warp(lane_index() / kRowPieces),
                                                     lane_index() % kRowPieces))),
        input_offset_(
            opaque(swizzled<kInputBytes>(threadIdx.x / kInputPieces, threadIdx.x % kInputPieces))) {
  }

  /// Fills all but one stage, and calls `wait()` between W and x.
  template <class Wait>
  __device__ __forceinline__ void start(const Wait& wait) {
    Place inputs = place_;
    int filled = 0;
#pragma unroll 1
    for (; filled < params_.stages - 1 && tile_ < work_.end_tile; ++filled) copy_weights();
    wait();
#pragma unroll 1
    for (int stage = 0; stage < params_.stages - 1; ++stage, inputs.advance()) {
      if (stage < filled) copy_inputs(inputs);
      commit_copies();
    }
  }

  /// Returns once the oldest stage has landed, and starts to fill the one that was read last.
  __device__ __forceinline__ void turn() {
    if (params_.stages == kMaxStages) {
      wait_for_copy_groups<kMaxStages - 2>();
    } else {
      wait_for_copy_groups<kMinStages - 2>();
    }
    __syncthreads();  // all wait for this stage's copies, and for the last one's readers
    if (tile_ < work_.end_tile) {
      copy_inputs(place_);
      copy_weights();
    }
    commit_copies();
  }

 private:
  __device__ __forceinline__ void find_rows() {
    const int lane = lane_index();
    own_row_ = Rows(params_.problem, tile_)
                   .of_expert(work_.tokens.expert, Rows::in_warp(lane % Rows::kWarpRows));
    const auto own = reinterpret_cast<std::uintptr_t>(params_.problem.weight.row(own_row_));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, own, pass * kPassRows + lane / kRowPieces));
    }
  }

  /// Past a row's end are zeros.
  __device__ __forceinline__ void copy_weights() {
    if (place_.starts_tile()) find_rows();
    const int piece = lane_index() % kRowPieces;
    const unsigned byte = place_.index() * kWeightBytes + 16 * piece;
    const SharedAddress first = place_.stage() + weight_offset_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async<true>(moved<kWeightBytes>(first, pass * kPassRows, 0), rows_[pass] + byte, 1,
                       byte >= params_.weight_row_bytes);
    }
    if constexpr (kIsGrouped<F>) {
      if (place_.starts_window() && lane_index() < Rows::kWarpRows) {
        const GroupTables& tables = params_.tables;
        copy_window(place_.window(), tables.scales);
        if (F::Codes::kHasZeros) {
          copy_window(place_.window() + tables.scales.bytes * kRows, tables.zeros);
        }
      }
    }
    place_.advance();
    if (place_.starts_tile()) ++tile_;
  }

  __device__ __forceinline__ void copy_window(SharedAddress to, const GroupWindow& window) const {
    const int first = window.piece_of(place_.index() * kInputs);
#pragma unroll 1
    for (int done = 0; done < window.bytes; done += 16) {
      copy_async<true>(to + done * kRows + 16 * Rows::in_warp(lane_index()),
                       window.table + own_row_ * window.row_bytes + first + done, 1,
                       first + done >= window.row_bytes);
    }
  }

  /// Rows past the tile's count keep what they held, and their sums are dropped.
  __device__ __forceinline__ void copy_inputs(const Place& place) const {
    constexpr int kInputPasses = ceil_div(kTokens, kPassTokens);
    const int count = work_.tokens.count;
    const int token = threadIdx.x / kInputPieces;
    const unsigned byte = place.index() * kInputBytes + 16 * (threadIdx.x % kInputPieces);
    const std::byte* rows[kInputPasses];
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      rows[pass] = header_.inputs[token + pass * kPassTokens];
    }
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      const int first = pass * kPassTokens;
      copy_async(moved<kInputBytes>(place.stage() + input_offset_, first, 0) + kInputOffset,
                 rows[pass] + byte, token < count - first, byte >= params_.input_row_bytes);
    }
    if (kHasInputGroups<F> && threadIdx.x < count) {
      const linfuse::Rows& scales = params_.problem.base.scales;
      const int input = header_.segments.pairs[threadIdx.x] / params_.pairs_per_base_input;
      copy_word_async(place.stage() + kInputScaleOffset + 4 * threadIdx.x,
                      static_cast<const float*>(scales.data) + place.index() * scales.stride +
                          scale_place(input));
    }
  }

  const Params& params_;
  const Header& header_;
  const Work& work_;
  Place place_;
  int tile_;
  int weight_offset_;
  int input_offset_;
  std::int64_t own_row_ = 0;
  const std::byte* rows_[kPasses] = {};
};

}  // namespace linfuse::cuda::sm80
