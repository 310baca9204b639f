// The base product of a stage. Weights are the 16-row operand, and each warp has its own, so
// nothing is converted twice.
#pragma once

#include "cuda/sm80/loader.cuh"

namespace linfuse::cuda::sm80 {

template <WeightFormat F, int kShape>
class Mainloop {
  using Operand = typename F::Operand;
  using Place = typename Loader<F, kShape>::Place;
  static constexpr Geometry kGeometry = kGeometryOf<F, kShape>;
  static constexpr int kTokens = kGeometry.shape.tokens;
  static constexpr int kRows = kGeometry.rows();
  static constexpr int kRowTiles = kGeometry.shape.row_tiles;
  static constexpr int kWeightBytes = kGeometry.weight_bytes();
  static constexpr int kInputBytes = kGeometry.input_bytes();
  static constexpr int kInputs = kGeometry.inputs();
  static constexpr int kInputOffset = kGeometry.input_offset();
  static constexpr int kInputScaleOffset = kGeometry.input_scale_offset();
  static constexpr int kChunkSteps = kChunkBytes / 32;
  /// Products into so many eights of tokens take turns, as each must wait for the last into its
  /// own.
  static constexpr int kAtOnce = std::min(kTokens / 8, std::is_same_v<Operand, E4M3> ? 2 : 4);

 public:
  /// A warp's, in the layout of ptx/mma.cuh.
  using Sums = SumOf<Operand>[kRowTiles][kTokens / 8][4];

  __device__ __forceinline__ Mainloop(const Params& params, int count)
      : params_(params),
        count_(count),
        weight_offset_(opaque(swizzled<kWeightBytes>(TileRows<kRows>::in_warp(lane_index() % 16),
                                                     lane_index() / 16))),
        input_offset_(opaque(swizzled<kInputBytes>(lane_index() % 8, lane_index() / 8))),
        window_offset_(opaque(16 * first_place())) {}

  /// The place of the first of this thread's rows. The others follow at steps of 8.
  __device__ __forceinline__ static int first_place() {
    return TileRows<kRows>::in_warp(lane_index() / 4);
  }

  __device__ __forceinline__ void multiply(Sums& sums, F (&formats)[kRowTiles],
                                           const Place& place) const {
    const SharedAddress weights = place.stage() + weight_offset_;
    const Windows windows = windows_at(place);
    std::uint32_t packed[kRowTiles][4];
#pragma unroll
    for (int chunk = 0; chunk < kInputBytes / kChunkBytes; ++chunk) {
      Fragments a;
#pragma unroll
      for (int own = 0; own < kChunkSteps; ++own) {
        const int step = chunk * kChunkSteps + own;
        if constexpr (kIsGrouped<F>) {
          const int input = step * 32 / sizeof(Operand);
          if (input % F::kSpan == 0) read_groups(formats, windows, input / kBlockInputs);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          if (step % F::kSteps == 0) {
            load_matrices(packed[r], moved<kWeightBytes>(weights, 16 * r, step / F::kSteps * 2));
          }
          formats[r].fragment(a[own][r], packed[r], step % F::kSteps);
        }
      }
#pragma unroll
      for (int first = 0; first < kTokens / 8; first += kAtOnce) {
        if (first > 0 && first % 4 == 0 && 8 * first >= count_) break;
        multiply_tokens(sums, formats, a, place.stage(), chunk, first);
      }
    }
  }

 private:
  using Fragments = std::uint32_t[kChunkSteps][kRowTiles][4];

  /// This thread's first scale and zero point in a stage.
  struct Windows {
    SharedAddress scales;
    SharedAddress zeros;
  };

  [[nodiscard]] __device__ __forceinline__ Windows windows_at(const Place& place) const {
    const GroupTables& tables = params_.tables;
    const unsigned input = place.index() * kInputs;
    const SharedAddress first = place.window() + window_offset_;
    // Without zero points, what is read for them is not used.
    const int zeros = tables.zeros.bytes != 0 ? tables.scales.bytes * kRows : 0;
    return {first + offset_in(tables.scales, kRows, input),
            first + zeros + offset_in(tables.zeros, kRows, input)};
  }

  __device__ __forceinline__ void read_groups(F (&formats)[kRowTiles], Windows windows,
                                              int block) const {
    const GroupOffsets& offsets = params_.group_offsets;
    const SharedAddress scales = windows.scales + (block > 0 ? offsets.scales[block] : 0);
    const SharedAddress zeros = windows.zeros + (block > 0 ? offsets.zeros[block] : 0);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      formats[i / 2].read_scale(i % 2, params_.tables, scales + 8 * 16 * i);
      if constexpr (F::Codes::kHasZeros) {
        formats[i / 2].read_zero(i % 2, params_.tables, zeros + 8 * 16 * i);
      }
    }
  }

  /// `first` counts eights of tokens.
  __device__ __forceinline__ void multiply_tokens(Sums& sums, const F (&formats)[kRowTiles],
                                                  const Fragments& a, SharedAddress stage,
                                                  int chunk, int first) const {
    SumOf<Operand> of_group[kRowTiles][kAtOnce][4] = {};
    std::uint32_t x[kAtOnce][4];
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int t = 0; t < kAtOnce && step % 2 == 0; ++t) {
        load_matrices(x[t],
                      kInputOffset + moved<kInputBytes>(stage + input_offset_, 8 * (first + t),
                                                        8 * chunk + 2 * step));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kRowTiles; ++i) {
        const int r = i / kAtOnce;
        const int t = i % kAtOnce;
        mma<Operand>(kHasInputGroups<F> ? of_group[r][t] : sums[r][first + t], a[step][r],
                     x[t][step % 2 * 2], x[t][step % 2 * 2 + 1]);
      }
    }
    if constexpr (kHasInputGroups<F>) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kRowTiles; ++i) {
        const int r = i / kAtOnce;
        const int t = i % kAtOnce;
        const int token = 8 * (first + t) + lane_index() % 4 * 2;
        formats[r].add_scaled(sums[r][first + t], of_group[r][t],
                              shared_at<float2>(stage + kInputScaleOffset + 4 * token));
      }
    }
  }

  const Params& params_;
  int count_;
  int weight_offset_;
  int input_offset_;
  int window_offset_;
};

}  // namespace linfuse::cuda::sm80
