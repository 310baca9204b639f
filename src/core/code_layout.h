// The packed layouts of quantised weights, the same on every device: row-major, with the inputs
// permuted within runs of 16 bytes. Whole rows let a kernel put any row anywhere in a tile, so
// gates need no layout of their own.
//
// Lane t of a quad holds inputs 2t, 2t+1, 2t+8 and 2t+9 of an `mma` or `wgmma` A fragment, and
// `ldmatrix` hands it bytes 4t to 4t+3. Each layout puts a pair of those inputs 16 bits apart,
// where one mask or byte permutation takes out both, and x keeps its own order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fp8.h"
#include "core/portable.h"
#include "linfuse/weight.h"

namespace linfuse {

/// An int4 weight keeps its groups' scales in bfloat16 only if all are smaller than this.
inline constexpr float kInt4ScaleLimit = 512;

inline constexpr int kRunBytes = 16;

/// A group of scales is a whole number of these, which is a run of int4.
inline constexpr int kBlockInputs = 32;

/// A stored integer is its code plus this, so that it can become a float's low bits.
LINFUSE_SHARED constexpr int code_bias(Format format) { return format == Format::kInt4 ? 8 : 128; }

/// Per-row int8 is padded only to whole runs, which makes it fit AllSpark's buffers.
LINFUSE_SHARED constexpr std::int64_t int8_row_bytes(std::int64_t k) {
  return round_up(k, kRunBytes);
}

/// Of a row with room for `places` codes.
constexpr std::int64_t code_row_bytes(Format format, bool grouped, std::int64_t places) {
  if (format == Format::kInt8 && !grouped) return int8_row_bytes(places);
  return round_up(places, kBlockInputs) / (format == Format::kInt4 ? 2 : 1);
}

/// The rows of a table of scales or zero points are padded with zeros, to whole pieces of 16 bytes.
constexpr std::int64_t table_columns(std::int64_t groups) { return round_up(groups, 8); }

/// The byte of a row that holds the int8 or fp8 code at `place`.
LINFUSE_SHARED constexpr std::int64_t byte_position(std::int64_t place) {
  return (place & ~std::int64_t{15}) | ((place & 7) << 1) | ((place >> 3) & 1);
}

/// The half byte, low ones first, that holds the int4 code at `place`.
LINFUSE_SHARED constexpr std::int64_t nibble_position(std::int64_t place) {
  return (place & ~std::int64_t{31}) | ((place & 7) << 2) | ((place >> 3) & 3);
}

LINFUSE_SHARED float load_code(const std::byte* row, Format format, std::int64_t place) {
  if (format == Format::kInt4) {
    const std::int64_t nibble = nibble_position(place);
    const int stored = static_cast<int>(row[nibble / 2]) >> (nibble % 2 * 4) & 15;
    return static_cast<float>(stored - code_bias(format));
  }
  const auto stored = static_cast<std::uint8_t>(row[byte_position(place)]);
  return format == Format::kFp8 ? fp8_to_float(stored, DType::kFloat8E4M3)
                                : static_cast<float>(stored - code_bias(format));
}

/// `code` must be one of the format's, and the row must have started as zero bytes.
inline void store_code(std::byte* row, Format format, std::int64_t place, float code) {
  if (format == Format::kFp8) {
    row[byte_position(place)] = std::byte{float_to_fp8(code, DType::kFloat8E4M3)};
    return;
  }
  const auto stored = static_cast<std::byte>(static_cast<int>(code) + code_bias(format));
  if (format == Format::kInt8) {
    row[byte_position(place)] = stored;
  } else {
    const std::int64_t nibble = nibble_position(place);
    row[nibble / 2] |= stored << (nibble % 2 * 4);
  }
}

}  // namespace linfuse
