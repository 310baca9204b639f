// Vectors run along N, and a's values are broadcast.
//
//   for each block of K
//     for each strip of a tile's columns   that panel of b, converted to fp32, stays in L1
//       for each six tokens                their sums stay in registers
#include "cpu/column_product.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/targets.h"
#include "cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/column_product.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = kHas32Registers ? 4 : 2;
constexpr std::int64_t kStripColumns = std::int64_t{kStripVectors} * kLanes;
constexpr int kTokensInRegisters = 6;
constexpr std::int64_t kBlockDepth = 64;
/// Few tokens wait for memory, whose prefetchers follow only so many rows of b at once.
constexpr std::int64_t kStreamedDepth = 8;

struct Panel {
  HWY_ALIGN std::array<float, kBlockDepth * kStripColumns> values;
  Range inputs;
  Range columns;
};

template <class Element>
void convert_panel(const Rows& b, Panel& panel) {
  float* to = panel.values.data();
  for (std::int64_t k = panel.inputs.begin; k < panel.inputs.end; ++k) {
    const Element* from = reinterpret_cast<const Element*>(b.row(k)) + panel.columns.begin;
    LINFUSE_UNROLL
    for (std::int64_t i = 0; i < kStripColumns; i += kLanes, to += kLanes) {
      const std::int64_t rest = panel.columns.size() - i;
      store(rest > 0 ? load_first(from + i, rest) : zeros(), to);
    }
  }
}

template <int kTokens>
HWY_NOINLINE void add_panel(const Rows& a, const Panel& panel, std::int64_t token,
                            const Rows& sums) {
  RegisterTile<kTokens, kStripVectors> products;
  clear(products);
  const float* inputs = reinterpret_cast<const float*>(a.row(token)) + panel.inputs.begin;
  for (std::int64_t k = 0; k < panel.inputs.size(); ++k) {
    Vec weights[kStripVectors];
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kStripVectors; ++v)
      weights[v] = load(&panel.values[k * kStripColumns + v * kLanes]);
    LINFUSE_UNROLL
    for (std::int64_t t = 0; t < kTokens; ++t) {
      const Vec input = splat(inputs[t * a.stride + k]);
      LINFUSE_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        products[t][v] = hn::MulAdd(input, weights[v], products[t][v]);
    }
  }
  const std::int64_t columns = panel.columns.size();
  const bool is_first = panel.inputs.begin == 0;
  LINFUSE_UNROLL
  for (std::int64_t t = 0; t < kTokens; ++t) {
    float* row = reinterpret_cast<float*>(sums.row(token + t)) + panel.columns.begin;
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kStripVectors; ++v) {
      const std::int64_t rest = columns - v * kLanes;
      if (rest <= 0) continue;
      float* to = row + v * kLanes;
      store_first(is_first ? products[t][v] : load_first(to, rest) + products[t][v], to, rest);
    }
  }
}

void multiply_tile(const Rows& a, const Rows& b, const Rows& sums, std::int64_t k_count,
                   const Tile& tile) {
  const auto tokens = static_cast<int>(tile.tokens.size());
  const std::int64_t depth = tokens <= kTokensInRegisters ? kStreamedDepth : kBlockDepth;
  Panel panel;
  for (std::int64_t k = 0; k < k_count; k += depth) {
    panel.inputs = Range{0, k_count}.piece(k, depth);
    for (std::int64_t at = tile.columns.begin; at < tile.columns.end; at += kStripColumns) {
      panel.columns = tile.columns.piece(at, kStripColumns);
      with_element(b.dtype, [&]<class Element>() HWY_ATTR { convert_panel<Element>(b, panel); });
      for_token_groups<kTokensInRegisters>(tokens, [&]<int kTokens>(int first) HWY_ATTR {
        add_panel<kTokens>(a, panel, tile.tokens.begin + first, sums);
      });
    }
  }
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {

HWY_EXPORT(multiply_tile);

void multiply_by_columns(const TensorView& a, const TensorView& b, const TensorView& sums,
                         int threads) {
  // A tile's sums stay in L2, and it reads as long a piece of b's rows as that allows.
  constexpr std::int64_t kTileSums = 65536;
  constexpr std::int64_t kColumnGranule = std::int64_t{4} * kMaxLanes;
  constexpr std::int64_t kThreadedProducts = 65536;
  const Range tokens{0, row_count(sums)};
  const Range columns{0, column_count(sums)};
  const std::int64_t token_tiles = ceil_div(tokens.end, kMaxTileTokens);
  const std::int64_t height = ceil_div(tokens.end, token_tiles);
  const std::int64_t bands = batch_count(sums) * token_tiles;
  const std::int64_t wanted =
      round_up(ceil_div(height * columns.end, kTileSums), ceil_div(std::int64_t{threads}, bands));
  const std::int64_t width = round_up(ceil_div(columns.end, wanted), kColumnGranule);
  const std::int64_t column_tiles = ceil_div(columns.end, width);
  const bool is_large = column_count(a) > kThreadedProducts / sums.elements();

  const auto multiply_on_target = HWY_DYNAMIC_DISPATCH(multiply_tile);
#pragma omp parallel for schedule(dynamic) if (is_large)
  for (std::int64_t index = 0; index < bands * column_tiles; ++index) {
    const std::int64_t band = index / column_tiles;
    const auto rows = [&](const TensorView& tensor) {
      const TensorView matrix = matrix_of(tensor, band / token_tiles);
      return Rows{matrix.data, matrix.strides[0], matrix.dtype};
    };
    multiply_on_target(rows(a), rows(b), rows(sums), column_count(a),
                       Tile{tokens.piece(band % token_tiles * height, height),
                            columns.piece(index % column_tiles * width, width)});
  }
}

}  // namespace linfuse::cpu
#endif
