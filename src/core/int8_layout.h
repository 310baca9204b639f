// The packed int8 layout, the same on every device: row-major, rows padded with zeros
// to a multiple of 16 inputs, and the inputs permuted within each group of 16.
//
// Lane t of a quad holds inputs 2t, 2t+1, 2t+8 and 2t+9 of an `mma` or `wgmma` A fragment, and
// `ldmatrix` hands it bytes 4t to 4t+3. Storing them as 2t, 2t+8, 2t+1, 2t+9 puts one pair in the
// even bytes and the other in the odd bytes, where one byte permutation converts each, and x keeps
// its own order. Whole rows let a kernel put any row anywhere in a tile, so gates need no layout of
// their own.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace linfuse {

inline constexpr int kInt8Group = 16;

LINFUSE_SHARED constexpr std::int64_t int8_row_bytes(std::int64_t k) {
  return round_up(k, kInt8Group);
}

/// A stored byte is its code plus this, so that it can become a float's low bits.
inline constexpr int kInt8Bias = 128;

/// The byte of a row that holds input `k`.
LINFUSE_SHARED constexpr std::int64_t int8_position(std::int64_t k) {
  return (k & ~std::int64_t{15}) | ((k & 7) << 1) | ((k >> 3) & 1);
}

}  // namespace linfuse
