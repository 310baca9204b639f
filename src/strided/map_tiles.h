// A map cut into tiles, and the work on one tile, which both back ends share.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/strided.h"
#include "strided/map.h"

namespace linfuse::elementwise {

inline constexpr int kTileBits = 10;
inline constexpr int kTileElements = 1 << kTileBits;

/// All operands have the shape of `out`, with at least two axes.
struct TiledMap {
  enum class Arithmetic : std::uint8_t { kCopy, kInteger, kReal };

  Map map;
  Arithmetic arithmetic;
  int column_bits;  ///< a tile has 2 to this many columns
  std::int64_t row_tiles;
  std::int64_t column_tiles;
  std::int64_t tiles;  ///< of the whole batch
};

class Tile {
 public:
  LINFUSE_SHARED Tile(const TiledMap& job, std::int64_t index)
      : Tile(job, index / (job.row_tiles * job.column_tiles),
             index % (job.row_tiles * job.column_tiles)) {}

  /// Computes elements `first`, `first + step` and so on.
  LINFUSE_SHARED void compute(int first, int step) const {
    for (int element = first; element < kTileElements; element += step) {
      const std::int64_t row = first_row_ + (element >> job_.column_bits);
      const std::int64_t column = first_column_ + (element & ((1 << job_.column_bits) - 1));
      if (row >= row_count(job_.map.out)) return;
      if (column >= column_count(job_.map.out)) continue;
      switch (job_.arithmetic) {
        case TiledMap::Arithmetic::kCopy: copy(row, column); break;
        case TiledMap::Arithmetic::kInteger: out_.store(row, column, integer(row, column)); break;
        case TiledMap::Arithmetic::kReal: out_.store(row, column, real(row, column)); break;
      }
    }
  }

 private:
  LINFUSE_SHARED Tile(const TiledMap& job, std::int64_t batch, std::int64_t index)
      : job_(job),
        first_row_(index / job.column_tiles << (kTileBits - job.column_bits)),
        first_column_(index % job.column_tiles << job.column_bits),
        out_(job.map.out, batch),
        in_(job.map.in, batch),
        zero_(job.map.zero, batch),
        scale_(job.map.scale, batch),
        second_scale_(job.map.second_scale, batch),
        addend_(job.map.addend, batch) {}

  LINFUSE_SHARED void copy(std::int64_t r, std::int64_t c) const {
    switch (size_of(out_.dtype())) {
      case 1: out_.at<std::uint8_t>(r, c) = in_.at<std::uint8_t>(r, c); break;
      case 2: out_.at<std::uint16_t>(r, c) = in_.at<std::uint16_t>(r, c); break;
      case 4: out_.at<std::uint32_t>(r, c) = in_.at<std::uint32_t>(r, c); break;
      default: out_.at<std::uint64_t>(r, c) = in_.at<std::uint64_t>(r, c);
    }
  }

  [[nodiscard]] LINFUSE_SHARED std::int64_t integer(std::int64_t r, std::int64_t c) const {
    auto bits = static_cast<std::uint64_t>(in_.integer(r, c));  // unsigned, so that it may wrap
    if (zero_.present()) bits -= zero_.integer(r, c);
    if (scale_.present()) bits *= scale_.integer(r, c);
    if (second_scale_.present()) bits *= second_scale_.integer(r, c);
    if (addend_.present()) bits += addend_.integer(r, c);
    const auto value = static_cast<std::int64_t>(bits);
    return job_.map.activation == Activation::kRelu && value < 0 ? 0 : value;
  }

  [[nodiscard]] LINFUSE_SHARED float real(std::int64_t r, std::int64_t c) const {
    float value = in_.real(r, c);
    if (zero_.present()) value -= zero_.real(r, c);
    if (scale_.present()) value *= scale_.real(r, c);
    if (second_scale_.present()) value *= second_scale_.real(r, c);
    if (addend_.present()) value += addend_.real(r, c);
    return activate(job_.map.activation, value);
  }

  const TiledMap& job_;
  std::int64_t first_row_;
  std::int64_t first_column_;
  Matrix out_;
  Matrix in_;
  Matrix zero_;
  Matrix scale_;
  Matrix second_scale_;
  Matrix addend_;
};

}  // namespace linfuse::elementwise
