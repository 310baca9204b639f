// Adding the adapters to a tile's sums in shared memory. A warp takes one segment at a time, and
// reads B straight into fragments. It keeps only the sums of the segment's own tokens and the
// slice's own rows, so nothing reaches any other.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/tile_rows.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {

template <class T, int kRows>
class Expand {
  /// The rows that a warp has in registers at once.
  static constexpr int kPassRows = 64;

 public:
  __device__ __forceinline__ Expand(const Params& params, const Header& header,
                                    const Segments& segments, const TileRows<kRows>& rows,
                                    float* sums, int pitch)
      : params_(params),
        header_(header),
        segments_(segments),
        rows_(rows),
        sums_(sums),
        pitch_(pitch) {}

  __device__ __forceinline__ void run(int segment_count) const {
    constexpr int kPasses = kRows / kPassRows;
    const AdapterData& adapters = params_.problem.adapters;
#pragma unroll 1
    for (int item = warp_index(); item < segment_count * kPasses; item += kThreads / 32) {
      const Segments::Segment segment = segments_.list[item / kPasses];
      const int first_place = item % kPasses * kPassRows + lane_index() / 4;
      const SliceEntry* entries =
          slot_entries(adapters, segments_.slots[segments_.sorted[segment.first]]);
#pragma unroll 1
      for (int slice = 0; slice < adapters.slices; ++slice) {
        add_slice(segment, first_place, slice, entries[slice]);
      }
    }
  }

 private:
  __device__ __forceinline__ void add_slice(Segments::Segment segment, int first_place, int slice,
                                            const SliceEntry& entry) const {
    const std::int64_t* bounds = slice_bounds(params_.problem.adapters) + slice;
    const auto width = static_cast<unsigned>(bounds[1] - bounds[0]);
    unsigned own_rows[kPassRows / 8];  // at `width` or past it outside the slice
    bool any = false;
#pragma unroll
    for (int i = 0; i < kPassRows / 8; ++i) {
      own_rows[i] = rows_[first_place + 8 * i] - static_cast<int>(bounds[0]);
      any |= own_rows[i] < width;
    }
    if (entry.rank == 0 || !__any_sync(kAllLanes, any)) return;

    const int quarter = lane_index() % 4;
    const int member = min(lane_index() / 4, segment.count - 1);
    const int pair = header_.pairs[segments_.sorted[segment.first + member]];
    const auto* shrunk = reinterpret_cast<const float2*>(params_.shrunk.of(pair, slice)) + quarter;
    const auto* b = reinterpret_cast<const std::uint32_t*>(entry.b) + quarter;
    const std::int64_t plane_words = b_layout(DeviceType::kCuda, width, entry.rank).rank_stride / 2;
    float parts[kPassRows / 16][4] = {};
#pragma unroll 2
    for (int plane = 0; plane * kFactorPadding < entry.rank; ++plane, b += plane_words) {
      const float2 values = shrunk[4 * plane];
      const auto factors = [&](int i) {
        return unpack_pair<T>(own_rows[i] < width ? b[4 * std::int64_t{own_rows[i]}] : 0);
      };
#pragma unroll
      for (int r = 0; r < kPassRows / 16; ++r) {
        mma_tf32(parts[r], factors(2 * r), factors(2 * r + 1), values);
      }
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      if (2 * quarter + column >= segment.count) continue;
      const int token = segments_.sorted[segment.first + 2 * quarter + column];
#pragma unroll
      for (int i = 0; i < kPassRows / 8; ++i) {
        if (own_rows[i] >= width) continue;
        float& sum = sums_[token * pitch_ + first_place + 8 * i];
        sum = fmaf(entry.scale, parts[i / 2][i % 2 * 2 + column], sum);
      }
    }
  }

  const Params& params_;
  const Header& header_;
  const Segments& segments_;
  const TileRows<kRows>& rows_;
  float* sums_;
  int pitch_;
};

}  // namespace linfuse::cuda::sm80
