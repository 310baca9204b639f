// Adding the adapters to a tile's sums in shared memory. A warp takes `kAtOnce` segments and half
// of the rows at a time, and reads B straight into fragments. It keeps only the sums of a segment's
// own tokens and the slice's own rows, so nothing reaches any other.
#pragma once

#include "cuda/common/float4.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/tile_rows.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {

template <class T, int kRows, int kAtOnce>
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
    if (threadIdx.x < listed()) {
      header.factors[threadIdx.x] = look_up(threadIdx.x / slices(), threadIdx.x % slices());
    }
    __syncthreads();  // all wait for the factors
  }

  [[nodiscard]] __device__ __forceinline__ bool empty() const { return segment_count_ == 0; }

  /// A warp's operands for 16 ranks, of which a lane has four.
  struct Held {
    uint2 b[kAtOnce][kPassRows / 8] = {};
    Float4 shrunk[kAtOnce] = {};  ///< of the first chunk
    bool has_b = false;
    bool has_shrunk = false;
  };

  /// The warp's first operands, to arrive while the base product runs. An SM answers loads in
  /// order, so even one that hits L1 would wait behind the next tile's weights.
  [[nodiscard]] __device__ __forceinline__ Held fetch(const TileRows<kRows>& rows,
                                                      bool is_shrunk) const {
    Held held;
    for_each_batch(rows, [&](const Batch& batch) {
      load_b(held, batch, 0);
      if (is_shrunk) load_shrunk(held.shrunk, batch, 0, 0);
      held.has_b = true;
      held.has_shrunk = is_shrunk;
      return false;
    });
    return held;
  }

  __device__ __forceinline__ void add(const TileRows<kRows>& rows, Held held, float* sums,
                                      int pitch) const {
    for_each_batch(rows, [&](const Batch& batch) {
      add_batch(batch, held, sums + first_place() + lane_index() / 4, pitch);
      return true;
    });
  }

 private:
  /// A segment's factor. Its rank is 0 if it adds nothing.
  struct Item {
    Segments::Segment segment;
    const std::byte* b;
    float scale;
    int rank;

    [[nodiscard]] __device__ __forceinline__ bool has_plane(int first_rank) const {
      return first_rank + lane_index() % 4 / 2 * kFactorPadding < rank;
    }
  };

  /// Items of one slice, for the warp's half of the rows.
  struct Batch {
    int slice;
    unsigned slice_rows;
    int first_row;  ///< counted from the slice's first, and so perhaps negative
    int step;
    Item items[kAtOnce];

    [[nodiscard]] __device__ __forceinline__ int largest_rank() const {
      int largest = 0;
#pragma unroll
      for (const Item& item : items) largest = max(largest, item.rank);
      return largest;
    }

    /// At the slice's count or past it outside the slice.
    [[nodiscard]] __device__ __forceinline__ unsigned row(int eight) const {
      return first_row + (lane_index() / 4 + 8 * eight) * step;
    }
  };

  __device__ __forceinline__ static int first_place() { return warp_index() % 2 * kPassRows; }

  /// While `visit` returns true. Blocks that split K deal the segments round.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const TileRows<kRows>& rows,
                                                 const Visit& visit) const {
    if (empty()) return;
#pragma unroll 1
    for (int slice = 0; slice < slices(); ++slice) {
      const Factor any = factor_of(0, slice);
      Batch batch{slice, any.rows, rows[first_place()] - any.first_row, rows.step()};
      if (batch.first_row >= static_cast<int>(any.rows)) continue;
      if (batch.first_row + kPassRows * batch.step <= 0) continue;
      const int stride = 2 * gridDim.y;
#pragma unroll 1
      for (int first = blockIdx.y + warp_index() / 2 * gridDim.y; first < segment_count_;
           first += kAtOnce * stride) {
#pragma unroll
        for (int index = 0; index < kAtOnce; ++index) {
          const int segment = min(first + index * stride, segment_count_ - 1);
          // A branch between the look-ups would make each wait for the last.
          const Factor factor = kAtOnce > 1 ? look_up(segment, slice) : factor_of(segment, slice);
          batch.items[index] = {header_.segments.list[segment], factor.b, factor.scale,
                                first + index * stride < segment_count_ ? factor.rank : 0};
        }
        if (batch.largest_rank() > 0 && !visit(batch)) return;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ int slices() const {
    return params_.problem.adapters.slices;
  }
  [[nodiscard]] __device__ __forceinline__ int listed() const {
    return min(segment_count_ * slices(), kListedFactors);
  }

  [[nodiscard]] __device__ __forceinline__ Factor factor_of(int segment, int slice) const {
    const int index = segment * slices() + slice;
    return index < kListedFactors ? header_.factors[index] : look_up(segment, slice);
  }

  [[nodiscard]] __device__ __forceinline__ Factor look_up(int segment, int slice) const {
    const AdapterData& adapters = params_.problem.adapters;
    const Segments& segments = header_.segments;
    const SliceEntry entry = load_entry(adapters, slot_of(segments, segments.list[segment]), slice);
    const std::int64_t* bounds = slice_bounds(adapters) + slice;
    return {entry.b, entry.scale, entry.rank, static_cast<int>(bounds[0]),
            static_cast<unsigned>(bounds[1] - bounds[0])};
  }

  __device__ __forceinline__ static void load_b(Held& held, const Batch& batch, int rank) {
    const int quarter = lane_index() % 4;
    const std::int64_t plane = rank / kFactorPadding + quarter / 2;
    const std::int64_t plane_bytes =
        2 * b_layout(DeviceType::kCuda, batch.slice_rows, 0).rank_stride;
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      const Item& item = batch.items[index];
      const auto* b = reinterpret_cast<const uint2*>(item.b + plane * plane_bytes) + quarter % 2;
#pragma unroll
      for (int i = 0; i < kPassRows / 8; ++i) {
        const unsigned row = min(batch.row(i), batch.slice_rows - 1);
        held.b[index][i] = item.has_plane(rank) ? __ldcg(b + 2 * row) : uint2{};
      }
    }
  }

  __device__ __forceinline__ void load_shrunk(Float4 (&shrunk)[kAtOnce], const Batch& batch,
                                              int rank, int chunk) const {
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      const Item& item = batch.items[index];
      const int pair = pair_of(header_.segments, item.segment, lane_index() / 4);
      const float* own = params_.shrunk.of(pair, batch.slice, chunk) + rank + lane_index() % 4 * 4;
      shrunk[index] = item.has_plane(rank) ? Float4::at(own) : Float4{};
    }
  }

  __device__ __forceinline__ void add_other_chunks(Held& held, const Batch& batch, int rank) const {
    constexpr int kChunksAtOnce = kAtOnce > 1 ? 3 : 1;
#pragma unroll kChunksAtOnce
    for (int chunk = 1; chunk < params_.shrunk.chunks; ++chunk) {
      Float4 more[kAtOnce];
      load_shrunk(more, batch, rank, chunk);
#pragma unroll
      for (int index = 0; index < kAtOnce; ++index) held.shrunk[index] += more[index];
    }
  }

  __device__ __forceinline__ void add_batch(const Batch& batch, Held& held, float* sums,
                                            int pitch) const {
    float parts[kAtOnce][kPassRows / 16][4] = {};
#pragma unroll 1
    for (int rank = 0; rank < batch.largest_rank(); rank += 2 * kFactorPadding) {
      if (!held.has_b) load_b(held, batch, rank);
      if (!held.has_shrunk) load_shrunk(held.shrunk, batch, rank, 0);
      held.has_b = held.has_shrunk = false;
      add_other_chunks(held, batch, rank);
#pragma unroll
      for (int index = 0; index < kAtOnce; ++index) {
        multiply(parts[index], held.b[index], held.shrunk[index]);
      }
    }
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      scatter(batch, batch.items[index], parts[index], sums, pitch);
    }
  }

  __device__ __forceinline__ static void multiply(float (&parts)[kPassRows / 16][4],
                                                  const uint2 (&b)[kPassRows / 8], Float4 x) {
#pragma unroll
    for (float& value : x.values) value = round_to_tf32(value);
#pragma unroll
    for (int r = 0; r < kPassRows / 16; ++r) {
      const uint2 upper = b[2 * r];
      const uint2 lower = b[2 * r + 1];
      mma_tf32(parts[r], unpack_pair<T>(upper.x), unpack_pair<T>(lower.x), {x[0], x[1]});
      mma_tf32(parts[r], unpack_pair<T>(upper.y), unpack_pair<T>(lower.y), {x[2], x[3]});
    }
  }

  __device__ __forceinline__ void scatter(const Batch& batch, const Item& item,
                                          const float (&parts)[kPassRows / 16][4], float* sums,
                                          int pitch) const {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const int member = lane_index() % 4 * 2 + column;
      if (item.rank == 0 || member >= item.segment.count) continue;
      float* own = sums + header_.segments.sorted[item.segment.first + member] * pitch;
#pragma unroll
      for (int i = 0; i < kPassRows / 8; ++i) {
        if (batch.row(i) >= batch.slice_rows) continue;
        own[8 * i] = fmaf(item.scale, parts[i / 2][i % 2 * 2 + column], own[8 * i]);
      }
    }
  }

  const Params& params_;
  const Header& header_;
  int segment_count_;
};

}  // namespace linfuse::cuda::sm80
