// The adapters' two products. Each token meets only its own adapter, at that adapter's own rank.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/adapter_runs.h"
#include "cpu/round_robin.h"
#include "cpu/tile.h"

namespace linfuse::cpu {

/// One thread shrinks this many ranks at a time.
inline constexpr int kRankGranule = 8;

/// How many shrunk values a token has room for.
inline std::int64_t shrunk_floats(const AdapterData& adapters) {
  return std::int64_t{adapters.slices} * round_up(adapters.max_rank, kRankGranule);
}

/// x · Aᵀ in fp32, for a block of tokens.
struct Shrunk {
  float* data = nullptr;
  std::int64_t first_token = 0;

  [[nodiscard]] float* of(const AdapterData& adapters, std::int64_t token, int slice) const {
    return data + ((token - first_token) * adapters.slices + slice) *
                      round_up(adapters.max_rank, kRankGranule);
  }
};

/// Computes this thread's share of `shrunk`.
void shrink(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
            RoundRobin turns);

/// Adds scale * shrunk · Bᵀ to the sums of the tokens in `runs`, then applies any gain and bias.
void expand(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
            const Sums& sums);

}  // namespace linfuse::cpu
