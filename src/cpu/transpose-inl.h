// Transposing a small fp32 matrix.
#if defined(LINFUSE_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_TRANSPOSE_INL_H
#undef LINFUSE_CPU_TRANSPOSE_INL_H
#else
#define LINFUSE_CPU_TRANSPOSE_INL_H
#endif

#include <cstdint>

#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

inline constexpr int kTransposeBlock = kLanes >= 4 ? 4 : 1;

HWY_INLINE void transpose_block(const float* from, std::int64_t from_stride, float* to,
                                std::int64_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  *to = *from;
  (void)from_stride, (void)to_stride;
#else
  const hn::FixedTag<float, kTransposeBlock> quad;
  const auto row0 = hn::LoadU(quad, from);
  const auto row1 = hn::LoadU(quad, from + from_stride);
  const auto row2 = hn::LoadU(quad, from + 2 * from_stride);
  const auto row3 = hn::LoadU(quad, from + 3 * from_stride);
  const auto left_even = hn::InterleaveLower(quad, row0, row2);
  const auto left_odd = hn::InterleaveLower(quad, row1, row3);
  const auto right_even = hn::InterleaveUpper(quad, row0, row2);
  const auto right_odd = hn::InterleaveUpper(quad, row1, row3);
  hn::StoreU(hn::InterleaveLower(quad, left_even, left_odd), quad, to);
  hn::StoreU(hn::InterleaveUpper(quad, left_even, left_odd), quad, to + to_stride);
  hn::StoreU(hn::InterleaveLower(quad, right_even, right_odd), quad, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(quad, right_even, right_odd), quad, to + 3 * to_stride);
#endif
}

/// `from` is a contiguous [kRows, kColumns].
template <int kRows, int kColumns>
HWY_INLINE void transpose(const float* from, float* to, std::int64_t to_stride) {
  static_assert(kRows % kTransposeBlock == 0 && kColumns % kTransposeBlock == 0);
  for (std::int64_t column = 0; column < kColumns; column += kTransposeBlock) {
    for (std::int64_t row = 0; row < kRows; row += kTransposeBlock) {
      transpose_block(from + row * kColumns + column, kColumns, to + column * to_stride + row,
                      to_stride);
    }
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
