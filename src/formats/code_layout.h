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

#include "formats/format_info.h"

namespace linfuse {

inline constexpr int kRunBytes = 16;

LINFUSE_SHARED constexpr int code_bias(Format format) { return info_of(format).bias(); }

/// Of a row with room for `places` codes.
constexpr std::int64_t code_row_bytes(Format format, bool grouped, std::int64_t places) {
  const FormatInfo info = info_of(format);
  return round_up(places, grouped ? kBlockInputs : info.row_step) * info.bits / 8;
}

/// The rows of a table of scales or zero points are padded with zeros, to whole pieces of 16 bytes.
constexpr std::int64_t table_columns(Format format, std::int64_t groups) {
  return round_up(groups, info_of(format).has_byte_scales() ? 16 : 8);
}

/// The byte of a row that holds the 8-bit code at `place`.
LINFUSE_SHARED constexpr std::int64_t byte_position(std::int64_t place) {
  return (place & ~std::int64_t{15}) | ((place & 7) << 1) | ((place >> 3) & 1);
}

/// The half byte, low ones first, that holds the 4-bit code at `place`.
LINFUSE_SHARED constexpr std::int64_t nibble_position(std::int64_t place) {
  return (place & ~std::int64_t{31}) | ((place & 7) << 2) | ((place >> 3) & 3);
}

/// The bits of the code at `place`.
LINFUSE_SHARED int load_bits(const std::byte* row, int bits, std::int64_t place) {
  if (bits == 8) return static_cast<int>(row[byte_position(place)]);
  const std::int64_t nibble = nibble_position(place);
  return static_cast<int>(row[nibble / 2]) >> (nibble % 2 * 4) & 15;
}

LINFUSE_SHARED float load_code(const std::byte* row, Format format, std::int64_t place) {
  const FormatInfo info = info_of(format);
  return info.decode(load_bits(row, info.bits, place));
}

/// The code at `place` as its format's `code_dtype` holds it.
LINFUSE_SHARED std::byte load_callers_code(const std::byte* row, Format format,
                                           std::int64_t place) {
  const FormatInfo info = info_of(format);
  return info.callers_code(load_bits(row, info.bits, place));
}

/// `code` must be one of the format's, and the row must have started as zero bytes.
template <Format kFormat>
LINFUSE_SHARED void store_code(std::byte* row, std::int64_t place, float code) {
  constexpr FormatInfo kInfo = info_of(kFormat);
  static_assert(kFormat == Format::kDense || kInfo.bits == 4 || kInfo.bits == 8, "has no layout");
  const std::byte stored = kInfo.encode(code);
  if constexpr (kInfo.bits == 8) {
    row[byte_position(place)] = stored;
  } else {
    const std::int64_t nibble = nibble_position(place);
    row[nibble / 2] |= stored << (nibble % 2 * 4);
  }
}

}  // namespace linfuse
