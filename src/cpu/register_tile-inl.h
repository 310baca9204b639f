// The accumulators of an inner loop.
#if defined(LINFUSE_CPU_REGISTER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_REGISTER_TILE_INL_H
#undef LINFUSE_CPU_REGISTER_TILE_INL_H
#else
#define LINFUSE_CPU_REGISTER_TILE_INL_H
#endif

#include <algorithm>

#include "cpu/vectors-inl.h"

// Left to itself, GCC unrolls too late to keep an array of vectors out of memory.
#define LINFUSE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

/// It stays in registers as long as every loop over it is unrolled. A std::array would not compile
/// for NEON: its constructor lacks the target attribute of the vectors'.
template <int kHeight, int kWidth>
using RegisterTile = Vec[kHeight][kWidth];

template <int kHeight, int kWidth>
HWY_INLINE void clear(RegisterTile<kHeight, kWidth>& tile) {
  LINFUSE_UNROLL
  for (int row = 0; row < kHeight; ++row) {
    LINFUSE_UNROLL
    for (int column = 0; column < kWidth; ++column) tile[row][column] = zeros();
  }
}

/// A token has four accumulators and one operand, and the tokens share one more operand.
inline constexpr int kVectorsPerToken = 4;
inline constexpr int kMaxTokensInRegisters =
    ((kHas32Registers ? 32 : 16) - 1) / (kVectorsPerToken + 1);

template <int kLimit, class Visit>
HWY_INLINE void with_count(int count, int first, const Visit& visit) {
  if (count == kLimit) return visit.template operator()<kLimit>(first);
  if constexpr (kLimit > 1) with_count<kLimit - 1>(count, first, visit);
}

/// Calls `visit.operator()<kTokens>(first)` for groups that fit the registers. Four tokens go as
/// two and two, since a lone token has too few sums to hide the latency of its additions.
template <int kMost = kMaxTokensInRegisters, class Visit>
HWY_INLINE void for_token_groups(int tokens, const Visit& visit) {
  for (int first = 0; first < tokens;) {
    const int left = tokens - first;
    const int count = left == kMost + 1 ? left / 2 : std::min(left, kMost);
    with_count<kMost>(count, first, visit);
    first += count;
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
