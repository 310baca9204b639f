// One item of the shrink: a group's tokens times a few units, each 16 ranks of one slice.
//
// Every warp of a cluster takes its own steps of 32 inputs. A thread copies just the 16 bytes of
// each row that make its own fragments, as K may be permuted if x and A agree. So shared memory
// serves as a deep queue of registers, and the loop has no barriers.
#pragma once

#include "cuda/float4.cuh"
#include "cuda/prefill/routing.cuh"
#include "cuda/prefill/shrunk.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tensor_copy.cuh"

namespace linfuse::cuda::prefill {

inline constexpr int kUnitRanks = 16;
inline constexpr int kShrinkStepInputs = 32;
/// A slot holds 16 bytes for each thread.
inline constexpr int kSlotBytes = 16 * kWindowTokens;
inline constexpr int kMaxShrinkCluster = 8;

struct ShrinkParams {
  Problem problem;
  Shrunk shrunk;
  int group_shift;
  int cluster_shift;
  int slots;
};

/// Slots follow this in shared memory.
template <int kTiles>
struct alignas(128) ShrinkHeader {
  Routing routing;
  /// The sums of each block of the cluster, for the `mma` tiles that this one finishes.
  std::uint64_t landed;
  Float4 inbox[kTiles < kMaxShrinkCluster ? kMaxShrinkCluster : kTiles][32];
};

template <class T, int kUnits, int kTokenTiles>
class ShrinkItem {
  static constexpr int kTiles = kUnits * kTokenTiles;

  /// Units go through the slices first, then the ranks.
  struct Unit {
    int slice;
    int first_rank;
    SliceEntry entry;

    [[nodiscard]] __device__ __forceinline__ int ranks() const { return entry.rank - first_rank; }
  };

 public:
  using Header = ShrinkHeader<kTiles>;

  __device__ __forceinline__ ShrinkItem(const ShrinkParams& params, Header& header, Group group,
                                        int first_unit, int units)
      : params_(params),
        header_(header),
        group_(group),
        first_unit_(first_unit),
        units_(units),
        token_tiles_(ceil_div(int{group.count}, 8)) {}

  /// `turn` counts the cluster's items.
  __device__ __forceinline__ void run(int turn) {
    find_rows();
    const int depth = params_.slots / (2 * units_ + token_tiles_);
    if (depth >= 8) {
      multiply<8>();
    } else if (depth >= 4) {
      multiply<4>();
    } else if (depth == 3) {
      multiply<3>();
    } else {
      multiply<2>();
    }
    cluster_wait();  // until every block has set up, or has read its inbox for the item before
send_sums();
finish(turn);
__syncthreads();  // the next copies wait until the slots have been added up
cluster_arrive();
  }

 private:
  __device__ __forceinline__ void find_rows() {
    const Problem& problem = params_.problem;
    const int row = lane_index() / 4;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      const Unit unit = unit_at(u);
      a_[u] = unit.entry.a + (unit.first_rank + row) * a_row_bytes();
      if (unit.entry.a != nullptr) {
        present_ |= (row < unit.ranks() ? 1 : 0) << 2 * u | (row + 8 < unit.ranks() ? 2 : 0) << 2 * u;
      }
    }
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      x_[t] = static_cast<const std::byte*>(problem.x.data) + 2 * problem.x.stride * token_at(8 * t + row);
      present_ |= (8 * t + row < group_.count ? 1 : 0) << (2 * kUnits + t);
    }
  }

  template <int kDepth>
  __device__ __forceinline__ void multiply() {
    const int step_bytes = (2 * kShrinkStepInputs * kWindowWarps) << params_.cluster_shift;
    const int row_bytes = static_cast<int>(a_row_bytes());
    const int first = 2 * kShrinkStepInputs * (rank_in_cluster() * kWindowWarps + warp_index());
    const int queue_step = (2 * units_ + token_tiles_) * kSlotBytes;

    // The first rounds only copy, and the last only multiply.
    int place = 0;
#pragma unroll 1
    for (int offset = first; offset - (kDepth - 1) * step_bytes < row_bytes; offset += step_bytes) {
      if (offset < row_bytes) copy_step(place * queue_step, offset + lane_index() % 4 * 16);
      commit_copies();
      place = place + 1 == kDepth ? 0 : place + 1;
      if (offset - (kDepth - 1) * step_bytes < first) continue;
      wait_for_copy_groups<kDepth - 1>();
      multiply_step(place * queue_step);
    }
  }

  __device__ __forceinline__ void copy_step(int place, int offset) const {
    SharedAddress slot = shared_address(my_slots()) + place;
    const unsigned present = offset < a_row_bytes() ? present_ : 0;
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t >= token_tiles_) break;
      copy_async(slot, x_[t] + offset, 1, (present & 1 << (2 * kUnits + t)) == 0);
      slot += kSlotBytes;
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      copy_async(slot, a_[u] + offset, 1, (present & 1 << 2 * u) == 0);
      copy_async(slot + kSlotBytes, a_[u] + 8 * a_row_bytes() + offset, 1,
                 (present & 2 << 2 * u) == 0);
      slot += 2 * kSlotBytes;
    }
  }

  __device__ __forceinline__ void multiply_step(int place) {
    const auto* slot = reinterpret_cast<const uint4*>(my_slots() + place);
    uint4 x[kTokenTiles] = {};
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t < token_tiles_) x[t] = slot[t * kWindowTokens];
    }
    slot += token_tiles_ * kWindowTokens;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (u >= units_) break;
      const uint4 upper = slot[2 * u * kWindowTokens];
      const uint4 lower = slot[(2 * u + 1) * kWindowTokens];
      const std::uint32_t a[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                     {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) mma<T>(sums_[u][t].values, a[0], x[t].x, x[t].y);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) mma<T>(sums_[u][t].values, a[1], x[t].z, x[t].w);
    }
  }

  /// Adds up the block's warps, and sends each `mma` tile to the block that finishes it.
  __device__ __forceinline__ void send_sums() const {
    auto* slots = reinterpret_cast<float*>(my_slots());
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile >= tiles()) break;
      sums_[tile / kTokenTiles][tile % kTokenTiles].store(slots + tile * kSlotBytes / 4);
    }
    __syncthreads();  // a tile's warp waits for all the others' sums
    const int shift = params_.cluster_shift;
    for (int tile = warp_index(); tile < tiles(); tile += kWindowWarps) {
      const float* first = reinterpret_cast<const float*>(&header_ + 1) + tile * kSlotBytes / 4 + 4 * lane_index();
      Float4 total = Float4::at(first);
#pragma unroll
      for (int warp = 1; warp < kWindowWarps; ++warp) total += Float4::at(first + warp * 128);
      const int owner = tile % (1U << shift);
      const Float4& place = header_.inbox[tile - owner + rank_in_cluster()][lane_index()];
      send(in_block(owner, shared_address(&place)), total.values,
           in_block(owner, shared_address(&header_.landed)));
    }
  }

  __device__ __forceinline__ void finish(int turn) const {
    const int blocks = 1 << params_.cluster_shift;
    const int owned = (tiles() - rank_in_cluster() + blocks - 1) >> params_.cluster_shift;
    const Barrier landed(header_.landed);
    if (threadIdx.x == 0) arrive_expecting(landed, owned * blocks * 32 * sizeof(Float4));
    for (int index = warp_index(); index < owned; index += kWindowWarps) {
      const int tile = index * blocks + rank_in_cluster();
      const Unit unit = unit_at(tile / kTokenTiles);
      landed.wait(turn % 2);  // for every block of the cluster
      Float4 total = {};
      for (int block = 0; block < blocks; ++block) {
        total += header_.inbox[index * blocks + block][lane_index()];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int member = tile % kTokenTiles * 8 + lane_index() % 4 * 2 + i % 2;
        if (member >= group_.count || i / 2 * 8 >= unit.ranks()) continue;
        const int rank = i / 2 * 8 + lane_index() / 4;
        const float value = rank < unit.ranks() ? total[i] * unit.entry.scale : 0.0F;
        *params_.shrunk.at(token_at(member), unit.slice, unit.first_rank + rank) =
            static_cast<std::uint16_t>(pack_pair<T>(value, 0.0F));
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Unit unit_at(int index) const {
    const AdapterData& adapters = params_.problem.adapters;
    const unsigned unit = first_unit_ + index;
    const int slice = unit % adapters.slices;
    return {slice, static_cast<int>(unit / adapters.slices * kUnitRanks),
            entry_of(adapters, group_.id, slice)};
  }

  [[nodiscard]] __device__ __forceinline__ std::int64_t token_at(int member) const {
    return std::int64_t{blockIdx.y} * kWindowTokens +
           header_.routing.tokens[group_.first + min(member, group_.count - 1)];
  }

  [[nodiscard]] __device__ __forceinline__ int tiles() const { return units_ * kTokenTiles; }
  [[nodiscard]] __device__ __forceinline__ int rank_in_cluster() const {
    return blockIdx.x % (1U << params_.cluster_shift);
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t a_row_bytes() const {
    return (static_cast<int>(params_.problem.k) + 7) / 8U * 16;
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* my_slots() const {
    return reinterpret_cast<std::byte*>(&header_ + 1) + 16 * threadIdx.x;
  }

  const ShrinkParams& params_;
  Header& header_;
  Group group_;
  int first_unit_;
  int units_;
  int token_tiles_;
  const std::byte* a_[kUnits] = {};
  const std::byte* x_[kTokenTiles];
  /// Which of this thread's rows exist: two of each unit, then one of each tile of tokens.
  unsigned present_ = 0;
  Float4 sums_[kUnits][kTokenTiles] = {};
};

}  // namespace linfuse::cuda::prefill
