// The rank-wide intermediate of the adapters, and the kernels on either side of it.
#pragma once

#include <cstdint>

#include "adapters/pool_table.h"
#include "core/kernel.h"
#include "cuda/common/go_signal.h"

namespace linfuse::cuda::lora::segmented {

/// The ranks in one plane of B, which are 16 bytes.
inline constexpr int kPlaneRanks = kFactorPadding;

/// One for each block of the shrink that a window can have. A warp reads them in one load.
inline constexpr int kSpillFlags = 256;

/// scale · x · Aᵀ in x's type, in planes like B's: [slice][rank / 8][token][8]. Only a token's own
/// planes are written, padded with zeros. A bad id has one rank, a NaN, in every slice.
struct Shrunk {
  std::uint16_t* data = nullptr;
  int slice_planes = 0;
  int tokens = 0;
  /// In fp16, the values that were spilled (cuda/lora/spill.cuh), each at its index in `data`.
  float* spilled = nullptr;
  /// And for each window, kSpillFlags bytes, which are all 0 unless one of its tokens has any.
  std::uint8_t* spill_flags = nullptr;

  [[nodiscard]] LINFUSE_SHARED std::uint16_t* in_plane(int plane, int token) const {
    return data + (std::int64_t{plane} * tokens + token) * kPlaneRanks;
  }
  [[nodiscard]] LINFUSE_SHARED std::uint16_t* at(int token, int slice, unsigned rank) const {
    return in_plane(slice * slice_planes + static_cast<int>(rank / kPlaneRanks), token) +
           rank % kPlaneRanks;
  }
};

inline constexpr int kWindowTokens = 256;

/// The shrink and the expand group tokens within windows. Each has as many blocks, so they are of
/// about equal size.
struct Windows {
  int count;
  int tokens;

  explicit Windows(const Problem& problem)
      : count(static_cast<int>(ceil_div(problem.tokens, kWindowTokens))),
        tokens(static_cast<int>(round_up(ceil_div(problem.tokens, count), 16))) {}
};

/// Clusters of more than two blocks do not reach every SM.
constexpr int processors_for_large_clusters(const DeviceInfo& device) {
  return device.processors * 7 / 8;
}

/// The shrink is compiled twice. The compact kernel has so few registers that it fits on an SM
/// beside a block of the narrow GEMM. The other takes larger items, and so reads x and A fewer
/// times.
struct ShrinkShape {
  int units;
  int segment_shift;
  int registers;

  [[nodiscard]] constexpr int token_tiles() const { return (1 << segment_shift) / 8; }
};

constexpr ShrinkShape shape_of(bool compact) {
  return compact ? ShrinkShape{.units = 3, .segment_shift = 4, .registers = 96}
                 : ShrinkShape{.units = 4, .segment_shift = 5, .registers = 168};
}

inline constexpr int kMaxClusterShift = 3;

struct ShrinkLaunch {
  ShrinkPlace place = ShrinkPlace::kBefore;
  int processors = 0;
  bool compact = false;
  int cluster_shift = 1;
  int shared_bytes = 0;
};

/// The shared memory with which two blocks fit an SM.
inline constexpr int kHalfSmBytes = 104 << 10;

inline ShrinkLaunch plan_shrink(const Problem& problem, const DeviceInfo& device, ShrinkPlace place,
                                int processors) {
  constexpr int kBesideBytes = 58 << 10;
  // Up to so many tokens, two blocks share an SM even with the card to themselves.
  constexpr int kMaxCompactTokens = 512;
  if (place == ShrinkPlace::kBeside) return {place, processors, true, 2, kBesideBytes};
  if (place == ShrinkPlace::kBefore && problem.tokens <= kMaxCompactTokens) {
    return {place, processors, true, kMaxClusterShift, kHalfSmBytes};
  }
  // It has the SM to itself, but for the prologue's blocks, which it must not wait for.
  constexpr int kPrologueBytes = 6 << 10;
  return {place, processors, false, 1, device.max_shared_bytes - kPrologueBytes};
}

/// x's rows must be aligned to 16 bytes, and padded with zeros to such a multiple. The next kernel
/// may read the caller's tensors once `go` is raised; without one, as soon as it starts.
void launch_shrink(const Problem& problem, const Shrunk& shrunk, const ShrinkLaunch& how,
                   GoSignal go, Stream stream);

/// out += shrunk · Bᵀ
void launch_expand(const Problem& problem, const Shrunk& shrunk, const DeviceInfo& device,
                   Stream stream);

}  // namespace linfuse::cuda::lora::segmented
