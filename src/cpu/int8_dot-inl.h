// Dot products of int8 inputs with rows of int8 codes, in int32, with vectors along K.
#if defined(LINFUSE_CPU_INT8_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_INT8_DOT_INL_H
#undef LINFUSE_CPU_INT8_DOT_INL_H
#else
#define LINFUSE_CPU_INT8_DOT_INL_H
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

using IntVec = hn::Vec<Ints>;

// Each kind of step adds a vector of products to a sum. Which lane gets which does not matter.

/// Widens the codes, as x86's instruction for pairs of bytes saturates.
struct PairStep {
  using Input = std::int16_t;
  using Codes = hn::CappedTag<Input, 2 * kMaxLanes>;

  static HWY_INLINE hn::Vec<Codes> load_stored(const std::uint8_t* stored) {
    return hn::PromoteTo(Codes(), hn::LoadU(hn::Rebind<std::uint8_t, Codes>(), stored));
  }
  static HWY_INLINE IntVec add(hn::Vec<Codes> stored, hn::Vec<Codes> inputs, IntVec sum) {
    IntVec rest = hn::Zero(Ints());
    sum = hn::ReorderWidenMulAccumulate(Ints(), stored, inputs, sum, rest);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
    asm("" : "+v"(sum.raw));  // or GCC puts the additions off, and spills the products
#endif
    return sum + rest;
  }
};

#if HWY_TARGET == HWY_AVX3
/// Needs VNNI. Highway 1.0's target for it lets the compiler use instructions that Ice Lake lacks.
struct QuadStep {
  using Input = std::int8_t;
  using Codes = hn::Repartition<Input, Ints>;

  static HWY_INLINE hn::Vec<Codes> load_stored(const std::uint8_t* stored) {
    return hn::LoadU(Codes(), reinterpret_cast<const Input*>(stored));
  }
  static HWY_INLINE IntVec add(hn::Vec<Codes> stored, hn::Vec<Codes> inputs, IntVec sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(stored.raw), "v"(inputs.raw));
    return sum;
  }
};
#endif

/// This many products of a stored byte and an input fit an int32.
inline constexpr std::int64_t kMaxIntegerDepth = 1 << 16;

inline constexpr int kIntegerRows = kVectorsPerToken;

/// A pair's products take a register more than a multiply-add does.
inline constexpr int kIntegerTokens = ((kHas32Registers ? 32 : 16) - 2) / (kIntegerRows + 1);

using StoredRows = std::array<const std::uint8_t*, kIntegerRows>;
using RowTotals = std::array<std::int32_t, kIntegerRows>;

/// Adds the products of a cache line of each row.
template <class Step, int kTokens>
HWY_INLINE void add_line(const StoredRows& rows, std::int64_t position,
                         const typename Step::Input* inputs, std::int64_t token_stride,
                         IntVec (&sums)[kTokens][kIntegerRows]) {
  const typename Step::Codes tag;
#pragma GCC unroll 4
  for (std::size_t k = 0; k < kCacheLineBytes; k += hn::MaxLanes(tag)) {
    LINFUSE_UNROLL
    for (int r = 0; r < kIntegerRows; ++r) {
      const auto stored = Step::load_stored(rows[r] + position + k);
      LINFUSE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        sums[t][r] = Step::add(stored, hn::LoadU(tag, inputs + t * token_stride + k), sums[t][r]);
      }
    }
  }
}

/// Sets each token's totals to its products with the stored bytes of `rows`, at up to
/// kMaxIntegerDepth `positions`. Zeros follow its inputs, up to a whole line.
template <class Step, int kTokens>
HWY_NOINLINE void integer_dot_tile(const StoredRows rows, Range positions,
                                   const typename Step::Input* inputs, std::int64_t token_stride,
                                   RowTotals* totals) {
  IntVec sums[kTokens][kIntegerRows];
  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    LINFUSE_UNROLL
    for (int r = 0; r < kIntegerRows; ++r) sums[t][r] = hn::Zero(Ints());
  }
  const std::int64_t whole_end = positions.end - positions.size() % kCacheLineBytes;
  if (whole_end < positions.end) {
    // A whole line would reach past the weight's last row.
    std::uint8_t ends[kIntegerRows][kCacheLineBytes] = {};
    StoredRows padded;
    for (int r = 0; r < kIntegerRows; ++r) {
      std::memcpy(ends[r], rows[r] + whole_end, positions.end - whole_end);
      padded[r] = ends[r];
    }
    add_line<Step>(padded, 0, inputs + whole_end, token_stride, sums);
  }
  for (std::int64_t k = positions.begin; k < whole_end; k += kCacheLineBytes) {
    LINFUSE_UNROLL
    for (const std::uint8_t* row : rows) prefetch_to_l1(row + k, kStreamAheadBytes);
    add_line<Step>(rows, k, inputs + k, token_stride, sums);
  }
  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    LINFUSE_UNROLL
    for (int r = 0; r < kIntegerRows; ++r) {
      totals[t][r] = hn::GetLane(hn::SumOfLanes(Ints(), sums[t][r]));
    }
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
