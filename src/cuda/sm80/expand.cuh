// Adding the adapters to a tile's sums in shared memory. A warp takes one segment and half of the
// rows at a time, and reads B straight into fragments. It keeps only the sums of the segment's own
// tokens and the slice's own rows, so nothing reaches any other.
#pragma once

#include "cuda/common/float4.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/tile_rows.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {

template <class T, int kRows>
class Expand {
  static constexpr int kPassRows = kRows / 2;

 public:
  /// The whole block calls this, with its tokens' adapters.
  __device__ __forceinline__ Expand(const Params& params, Header& header, PairAdapter own,
                                    int count)
      : params_(params),
        header_(header),
        segment_count_(find_segments(header.segments, own, count)) {
    if (empty()) return;
    if (threadIdx.x < listed()) header.factors[threadIdx.x] = look_up(threadIdx.x);
    __syncthreads();  // all wait for the factors
  }

  [[nodiscard]] __device__ __forceinline__ bool empty() const { return segment_count_ == 0; }

  /// A warp's operands for 16 ranks, of which a lane has four.
  struct Held {
    uint2 b[kPassRows / 8] = {};
    Float4 shrunk = {};  ///< of the first chunk
    bool has_b = false;
    bool has_shrunk = false;
  };

  /// The warp's first operands, to arrive while the base product runs. An SM answers loads in
  /// order, so even one that hits L1 would wait behind the next tile's weights.
  [[nodiscard]] __device__ __forceinline__ Held fetch(const TileRows<kRows>& rows,
                                                      bool is_shrunk) const {
    Held held;
    for_each_item(rows, [&](const Item& item) {
      load_b(held, item, 0);
      if (is_shrunk) held.shrunk = load_shrunk(item, 0, 0);
      held.has_b = true;
      held.has_shrunk = is_shrunk;
      return false;
    });
    return held;
  }

  /// For wider tiles, which have more segments and no registers to spare.
  __device__ __forceinline__ void prefetch(const TileRows<kRows>& rows) const {
    for_each_item(rows, [&](const Item& item) {
      // Eight rows of a plane fill a line.
      const unsigned row = item.first_row + lane_index() % 8 * (kPassRows / 8) * item.step;
      const int plane = lane_index() / 8;
      if (row < item.factor.rows && plane * kFactorPadding < item.factor.rank) {
        prefetch_to_l2(item.factor.b + plane * plane_bytes(item.factor) + std::int64_t{16} * row);
      }
      return true;
    });
  }

  __device__ __forceinline__ void add(const TileRows<kRows>& rows, Held held, float* sums,
                                      int pitch) const {
    for_each_item(rows, [&](const Item& item) {
      add_item(item, held, sums + first_place() + lane_index() / 4, pitch);
      return true;
    });
  }

 private:
  /// One slice of a segment's adapter, for the warp's half of the rows.
  struct Item {
    Segments::Segment segment;
    int slice;
    Factor factor;
    int first_row;  ///< counted from the slice's first, and so perhaps negative
    int step;

    /// At the slice's count or past it outside the slice.
    [[nodiscard]] __device__ __forceinline__ unsigned row(int eight) const {
      return first_row + (lane_index() / 4 + 8 * eight) * step;
    }
    [[nodiscard]] __device__ __forceinline__ bool has_plane(int rank) const {
      return rank + lane_index() % 4 / 2 * kFactorPadding < factor.rank;
    }
  };

  __device__ __forceinline__ static int first_place() { return warp_index() % 2 * kPassRows; }

  /// While `visit` returns true. Blocks that split K deal the segments round.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(const TileRows<kRows>& rows,
                                                const Visit& visit) const {
    if (empty()) return;
    const int first_row = rows[first_place()];
#pragma unroll 1
    for (int segment = blockIdx.y + warp_index() / 2 * gridDim.y; segment < segment_count_;
         segment += 2 * gridDim.y) {
#pragma unroll 1
      for (int slice = 0; slice < slices(); ++slice) {
        const int index = segment * slices() + slice;
        const Factor factor = index < kListedFactors ? header_.factors[index] : look_up(index);
        const int row = first_row - factor.first_row;
        const bool meets = row < static_cast<int>(factor.rows) && row + kPassRows * rows.step() > 0;
        if (factor.rank == 0 || !meets) continue;
        if (!visit(Item{header_.segments.list[segment], slice, factor, row, rows.step()})) return;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ int slices() const {
    return params_.problem.adapters.slices;
  }
  [[nodiscard]] __device__ __forceinline__ int listed() const {
    return min(segment_count_ * slices(), kListedFactors);
  }
  __device__ __forceinline__ static std::int64_t plane_bytes(const Factor& factor) {
    return 2 * b_layout(DeviceType::kCuda, factor.rows, 0).rank_stride;
  }

  [[nodiscard]] __device__ __forceinline__ Factor look_up(unsigned index) const {
    const AdapterData& adapters = params_.problem.adapters;
    const Segments& segments = header_.segments;
    const int slice = index % slices();
    const SliceEntry entry =
        load_entry(adapters, slot_of(segments, segments.list[index / slices()]), slice);
    const std::int64_t* bounds = slice_bounds(adapters) + slice;
    return {entry.b, entry.scale, entry.rank, static_cast<int>(bounds[0]),
            static_cast<unsigned>(bounds[1] - bounds[0])};
  }

  __device__ __forceinline__ static void load_b(Held& held, const Item& item, int rank) {
    const int quarter = lane_index() % 4;
    const std::int64_t plane = rank / kFactorPadding + quarter / 2;
    const auto* b =
        reinterpret_cast<const uint2*>(item.factor.b + plane * plane_bytes(item.factor)) +
        quarter % 2;
#pragma unroll
    for (int i = 0; i < kPassRows / 8; ++i) {
      held.b[i] =
          item.has_plane(rank) ? __ldcg(b + 2 * min(item.row(i), item.factor.rows - 1)) : uint2{};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Float4 load_shrunk(const Item& item, int rank,
                                                              int chunk) const {
    const int pair = pair_of(header_.segments, item.segment, lane_index() / 4);
    const float* shrunk = params_.shrunk.of(pair, item.slice, chunk) + rank + lane_index() % 4 * 4;
    return item.has_plane(rank) ? Float4::at(shrunk) : Float4{};
  }

  __device__ __forceinline__ void add_item(const Item& item, Held& held, float* sums,
                                           int pitch) const {
    float parts[kPassRows / 16][4] = {};
#pragma unroll 1
    for (int rank = 0; rank < item.factor.rank; rank += 2 * kFactorPadding) {
      if (!held.has_b) load_b(held, item, rank);
      Float4 x = held.has_shrunk ? held.shrunk : load_shrunk(item, rank, 0);
      held.has_b = held.has_shrunk = false;
#pragma unroll 3
      for (int chunk = 1; chunk < params_.shrunk.chunks; ++chunk)
        x += load_shrunk(item, rank, chunk);
#pragma unroll
      for (float& value : x.values) value = round_to_tf32(value);
#pragma unroll
      for (int r = 0; r < kPassRows / 16; ++r) {
        const uint2 upper = held.b[2 * r];
        const uint2 lower = held.b[2 * r + 1];
        mma_tf32(parts[r], unpack_pair<T>(upper.x), unpack_pair<T>(lower.x), {x[0], x[1]});
        mma_tf32(parts[r], unpack_pair<T>(upper.y), unpack_pair<T>(lower.y), {x[2], x[3]});
      }
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const int member = lane_index() % 4 * 2 + column;
      if (member >= item.segment.count) continue;
      float* own = sums + header_.segments.sorted[item.segment.first + member] * pitch;
#pragma unroll
      for (int i = 0; i < kPassRows / 8; ++i) {
        if (item.row(i) >= item.factor.rows) continue;
        own[8 * i] = fmaf(item.factor.scale, parts[i / 2][i % 2 * 2 + column], own[8 * i]);
      }
    }
  }

  const Params& params_;
  const Header& header_;
  int segment_count_;
};

}  // namespace linfuse::cuda::sm80
