// Tokens grouped by adapter, so that shuffled ids share their factors as well as sorted ones do.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "adapters/pool_table.h"
#include "cpu/tile.h"

namespace linfuse::cpu {

/// Short enough that a run's x stays in L2, and that one adapter gives many threads work.
inline constexpr int kMaxRunTokens = 24;

/// Some tokens that use the same adapter.
struct AdapterRun {
  const SliceEntry* slices;
  const std::int64_t* tokens;
  int token_count;
};

class AdapterRuns {
 public:
  /// The runs among at most kMaxTileTokens `tokens`; tokens without an adapter are in none. Asking
  /// for the same tokens again costs nothing, and asking for others ends the result's life.
  std::span<const AdapterRun> of(const AdapterData& adapters, Range tokens);

 private:
  Range tokens_;
  std::size_t run_count_ = 0;
  std::array<std::int64_t, kMaxTileTokens> order_;
  std::array<AdapterRun, kMaxTileTokens> runs_;
};

}  // namespace linfuse::cpu
