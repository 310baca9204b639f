// One item of the shrink: a segment's tokens times a few units, each 16 ranks of one slice.
//
// A team of blocks, all or part of a cluster, takes turns with steps of 256 inputs. In a step, each
// warp copies one row of every 8, and multiplies 32 inputs of all rows.
#pragma once

#include "cuda/common/float4.cuh"
#include "cuda/lora/segmented/routing.cuh"
#include "cuda/lora/segmented/shrunk.h"
#include "cuda/lora/segmented/spilled.cuh"
#include "cuda/lora/sizes.h"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tensor_copy.cuh"

namespace linfuse::cuda::lora::segmented {

inline constexpr int kSlotRowBytes = 512;
/// A slot holds one step of 8 rows.
inline constexpr int kSlotBytes = 8 * kSlotRowBytes;

struct ShrinkParams {
  Problem problem;
  Shrunk shrunk;
  GoSignal go;
  Windows windows;
  int cluster_shift;
  int slots;
};

/// Slots follow this in shared memory.
template <int kTiles>
struct alignas(128) ShrinkHeader {
  Routing routing;
  int largest_rank;
  std::uint64_t landed;
  std::uint64_t table[kCopiedTableWords];
  /// The sums of each block of the team, for the `mma` tiles that this one finishes.
  Float4 inbox[round_up(kTiles, 1 << kMaxClusterShift)][32];
};

template <class T, int kUnits, int kTokenTiles>
class ShrinkItem {
  static constexpr int kTiles = kUnits * kTokenTiles;
  static constexpr int kMaxDepth = 8;

  /// Units go through the slices first, then the ranks.
  struct Unit {
    int slice;
    int first_rank;
    SliceEntry entry;

    [[nodiscard]] __device__ __forceinline__ int ranks() const { return entry.rank - first_rank; }
  };

 public:
  using Header = ShrinkHeader<kTiles>;

  __device__ __forceinline__ ShrinkItem(const ShrinkParams& params, const AdapterData& adapters,
                                        Header& header, Segment segment, int first_unit, int units,
                                        int team_shift)
      : params_(params),
        adapters_(adapters),
        header_(header),
        segment_(segment),
        first_unit_(first_unit),
        units_(units),
        team_shift_(team_shift),
        token_tiles_(ceil_div(int{segment.count}, 8)) {}

  /// `turn` counts the items that the team has run; only a team of one block has several. An item
  /// past its adapter's ranks is not run.
  __device__ __forceinline__ void run(int& turn) {
    if (!find_rows()) return;
    multiply();
    if (turn == 0) cluster_wait();  // until every block has set up
    send_sums();
    finish(turn++);
    __syncthreads();  // the next copies wait until the slots and the inbox have been added up
  }

 private:
  /// A row that does not exist keeps what its slot held, which reaches no sum that is used.
  /// Returns whether any unit has ranks.
  __device__ __forceinline__ bool find_rows() {
    bool has_ranks = false;
    const Problem& problem = params_.problem;
    const int row = threadIdx.x / 32;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      const Unit unit = unit_at(u);
      has_ranks |= unit.ranks() > 0;
      a_[u] = unit.entry.a + std::int64_t{unit.first_rank + row} * a_row_bytes();
      if (unit.entry.a != nullptr) {
        present_ |= (row < unit.ranks() ? 1 : 0) << 2 * u | (row + 8 < unit.ranks() ? 2 : 0)
                                                                << 2 * u;
      }
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      x_[t] = static_cast<const std::byte*>(problem.x.data) +
              2 * problem.x.stride * token_at(8 * t + row);
      present_ |= (8 * t + row < segment_.count ? 1 : 0) << (2 * kUnits + t);
    }
    return has_ranks;
  }

  __device__ __forceinline__ void multiply() {
    const int step_slots = 2 * units_ + token_tiles_;
    const int stride = kSlotRowBytes << team_shift_;
    const int first = kSlotRowBytes * rank_in_team();
    int depth = 0;
    int ahead = first;
#pragma unroll 1
    for (; depth < kMaxDepth && (depth + 1) * step_slots <= params_.slots && ahead < a_row_bytes();
         ++depth, ahead += stride) {
      copy_step(depth * step_slots, ahead);
    }
    int place = 0;
#pragma unroll 1
    for (int offset = first; offset < a_row_bytes(); offset += stride, ahead += stride) {
      wait_for_all_groups_but<kMaxDepth - 1>(depth - 1);
      __syncthreads();  // all wait for every warp's rows
      multiply_step(place * step_slots);
      __syncthreads();  // and until all have read them
      if (ahead < a_row_bytes()) {
        copy_step(place * step_slots, ahead);
      } else {
        commit_copies();
      }
      place = place + 1 == depth ? 0 : place + 1;
    }
  }

  template <int kMost>
  __device__ __forceinline__ static void wait_for_all_groups_but(int pending) {
    if constexpr (kMost > 0) {
      if (pending < kMost) return wait_for_all_groups_but<kMost - 1>(pending);
    }
    wait_for_copy_groups<kMost>();
  }

  __device__ __forceinline__ void copy_step(int first_slot, int step_offset) const {
    SharedAddress slot = piece_at(first_slot, threadIdx.x / 32, lane_index());
    const int offset = step_offset + 16 * lane_index();
    const bool past_end = offset >= a_row_bytes();
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      const std::byte* upper = a_[u] + offset;
      copy_async(slot + 2 * u * kSlotBytes, upper, present_ & 1 << 2 * u, past_end);
      copy_async(slot + (2 * u + 1) * kSlotBytes, upper + std::int64_t{8} * a_row_bytes(),
                 present_ & 2 << 2 * u, past_end);
    }
    slot += 2 * units_ * kSlotBytes;
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      copy_async(slot + t * kSlotBytes, x_[t] + offset, present_ & 1 << (2 * kUnits + t), past_end);
    }
    commit_copies();
  }

  __device__ __forceinline__ void multiply_step(int first_slot) {
    const int lane = lane_index();
    const int first_piece = threadIdx.x / 32 * 4;
    std::uint32_t x[kTokenTiles][4];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int slot = first_slot + 2 * units_ + min(t, token_tiles_ - 1);
      load_matrices(x[t], piece_at(slot, lane % 8, first_piece + lane / 8));
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      std::uint32_t a[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices(a[half], piece_at(first_slot + 2 * u + lane / 8 % 2, lane % 8,
                                        first_piece + 2 * half + lane / 16));
      }
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const int t = i % kTokenTiles;
        const int half = i / kTokenTiles;
        mma<T>(sums_[u][t].values, a[half], x[t][2 * half], x[t][2 * half + 1]);
      }
    }
  }

  /// Swizzled, to spread the rows of an `ldmatrix` over all banks.
  [[nodiscard]] __device__ __forceinline__ SharedAddress piece_at(int slot, int row,
                                                                  int piece) const {
    return shared_address(&header_ + 1) + slot * kSlotBytes + row * kSlotRowBytes +
           (piece ^ row) * 16;
  }

  /// Adds up the block's warps, and sends each `mma` tile to the block that finishes it.
  __device__ __forceinline__ void send_sums() const {
    float* slots = reinterpret_cast<float*>(&header_ + 1) + 4 * threadIdx.x;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile >= tiles()) break;
      sums_[tile / kTokenTiles][tile % kTokenTiles].store(slots + tile * kSlotBytes / 4);
    }
    __syncthreads();  // a tile's warp waits for all the others' sums
    const int first_of_team = blockIdx.x % (1U << params_.cluster_shift) - rank_in_team();
    for (int tile = warp_index(); tile < tiles(); tile += kWindowWarps) {
      const float* first =
          reinterpret_cast<const float*>(&header_ + 1) + tile * kSlotBytes / 4 + 4 * lane_index();
      Float4 total = Float4::at(first);
#pragma unroll
      for (int warp = 1; warp < kWindowWarps; ++warp) total += Float4::at(first + warp * 128);
      const int owner = tile % (1U << team_shift_);
      const Float4& place = header_.inbox[tile - owner + rank_in_team()][lane_index()];
      send(in_block(first_of_team + owner, shared_address(&place)), total.values,
           in_block(first_of_team + owner, shared_address(&header_.landed)));
    }
  }

  __device__ __forceinline__ void finish(int turn) const {
    const int blocks = 1 << team_shift_;
    const int owned = (tiles() - rank_in_team() + blocks - 1) >> team_shift_;
    const Barrier landed(header_.landed);
    if (threadIdx.x == 0) arrive_expecting(landed, owned * blocks * 32 * sizeof(Float4));
    for (int index = warp_index(); index < owned; index += kWindowWarps) {
      const int tile = index * blocks + rank_in_team();
      const Unit unit = unit_at(tile / kTokenTiles);
      landed.wait(turn % 2);  // for every block of the team
      Float4 total = {};
      for (int block = 0; block < blocks; ++block) {
        total += header_.inbox[index * blocks + block][lane_index()];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int member = tile % kTokenTiles * 8 + lane_index() % 4 * 2 + i % 2;
        if (member >= segment_.count || i / 2 * 8 >= unit.ranks()) continue;
        const int rank = i / 2 * 8 + lane_index() / 4;
        const float value = rank < unit.ranks() ? total[i] * unit.entry.scale : 0.0F;
        const Shrunk& shrunk = params_.shrunk;
        std::uint16_t* place = shrunk.at(token_at(member), unit.slice, unit.first_rank + rank);
        const std::uint32_t bits = round_or_spill<T>(value);
        *place = static_cast<std::uint16_t>(bits);
        if (kMaySpill<T> && bits == kSpilled) {
          shrunk.spilled[place - shrunk.data] = value;
          raise_spill_flag(shrunk);
        }
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Unit unit_at(int index) const {
    const unsigned unit = first_unit_ + index;
    const int slice = unit % adapters_.slices;
    return {slice, static_cast<int>(unit / adapters_.slices * kUnitRanks),
            entry_of(adapters_, segment_.id, slice)};
  }

  [[nodiscard]] __device__ __forceinline__ int token_at(int member) const {
    return first_token_of(params_.windows) +
           header_.routing.tokens[segment_.first + min(member, segment_.count - 1)];
  }

  [[nodiscard]] __device__ __forceinline__ int tiles() const { return units_ * kTokenTiles; }
  [[nodiscard]] __device__ __forceinline__ int rank_in_team() const {
    return blockIdx.x % (1U << team_shift_);
  }
  [[nodiscard]] __device__ __forceinline__ int a_row_bytes() const {
    return (static_cast<int>(params_.problem.k) + 7) / 8U * 16;
  }

  const ShrinkParams& params_;
  const AdapterData& adapters_;
  Header& header_;
  Segment segment_;
  int first_unit_;
  int units_;
  int team_shift_;
  int token_tiles_;
  const std::byte* a_[kUnits] = {};
  const std::byte* x_[kTokenTiles];
  /// Which of this warp's rows exist: two of each unit, then one of each tile of tokens.
  unsigned present_ = 0;
  Float4 sums_[kUnits][kTokenTiles] = {};
};

}  // namespace linfuse::cuda::lora::segmented
