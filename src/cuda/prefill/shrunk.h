// The rank-wide intermediate of the adapters, and the kernels on either side of it.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "lora/pool_table.h"

namespace linfuse::cuda::prefill {

/// scale · x · Aᵀ in x's type, as [token][slice][rank]. Only a token's own ranks are written, with
/// zeros up to a whole plane of B. A bad id has one rank, a NaN, in every slice.
struct Shrunk {
  std::uint16_t* data = nullptr;
  int slice_stride = 0;
  int token_stride = 0;

  [[nodiscard]] LINFUSE_SHARED std::uint16_t* at(std::int64_t token, int slice, int rank) const {
    return data + token * token_stride + (slice * slice_stride + rank);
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

/// Clusters of more than two blocks do not reach every multiprocessor.
constexpr int processors_for_large_clusters(const DeviceInfo& device) {
  return device.processors * 7 / 8;
}

/// What a block of the shrink takes of a multiprocessor, if it is to leave room for a GEMM.
inline constexpr int kModestShrinkBytes = 56 << 10;
/// Above this, the shrink takes whole multiprocessors.
inline constexpr int kMaxModestTokens = 512;

/// x's rows must be aligned to 16 bytes, and padded with zeros to such a multiple. The next kernel
/// may start, and read the caller's tensors, while this one runs.
void launch_shrink(const Problem& problem, const Shrunk& shrunk, bool beside_gemm,
                   const DeviceInfo& device, Stream stream);

/// out += shrunk · Bᵀ
void launch_expand(const Problem& problem, const Shrunk& shrunk, const DeviceInfo& device,
                   Stream stream);

}  // namespace linfuse::cuda::prefill
