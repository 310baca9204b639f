// Dot products of a few tokens with many rows, with vectors along K. Weights are converted in
// registers and read from memory once.
#if defined(LINFUSE_CPU_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_DOT_INL_H
#undef LINFUSE_CPU_DOT_INL_H
#else
#define LINFUSE_CPU_DOT_INL_H
#endif

#include <array>
#include <cstdint>
#include <span>

#include "cpu/formats/formats-inl.h"
#include "cpu/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

inline constexpr int kDotRows = kVectorsPerToken;

template <class Element>
struct DotToken {
  DenseRow<Element> inputs;  ///< in the order of the rows' format
  float* sums;               ///< one per row, with room for a multiple of kDotRows
};

template <RowFormat Row>
struct DotRows {
  std::array<Row, kDotRows> now;
  /// Prefetched meanwhile: rows are too short for the hardware to find each in time.
  std::array<Row, kDotRows> next;
  std::int64_t positions;
  std::int64_t first_sum;
};

/// Adds one vector of products to every sum. `read` takes a vector from a row or a token.
template <int kTokens, class Row, class Element, class Read>
HWY_INLINE void dot_step(const std::array<Row, kDotRows>& rows, const DotToken<Element>* tokens,
                         const Read& read, RegisterTile<kTokens, kDotRows>& sums) {
  std::array<Vec, kTokens> inputs;
  for (int t = 0; t < kTokens; ++t) inputs[t] = read(tokens[t].inputs);
#pragma GCC unroll 4
  for (int r = 0; r < kDotRows; ++r) {
    const Vec weights = read(rows[r]);
    for (int t = 0; t < kTokens; ++t) sums[t][r] = hn::MulAdd(weights, inputs[t], sums[t][r]);
  }
}

template <int kTokens, RowFormat Row, class Element>
HWY_NOINLINE void dot_tile(const DotRows<Row>& rows, const DotToken<Element>* tokens) {
  auto sums = zero_tile<kTokens, kDotRows>();
  std::int64_t k = 0;
  const std::int64_t whole = rows.positions / kLanes * kLanes;
  while (k < whole) {
    for (const Row& row : rows.next) prefetch(row.address(k));
    const std::int64_t line_end = std::min(k + Row::kInputsPerLine, whole);
    for (; k < line_end; k += kLanes) {
      dot_step<kTokens>(
          rows.now, tokens, [k](const auto& row) HWY_ATTR { return row.at(k); }, sums);
    }
  }
  if (const std::int64_t rest = rows.positions - k; rest > 0) {
    dot_step<kTokens>(
        rows.now, tokens, [=](const auto& row) HWY_ATTR { return row.last(k, rest); }, sums);
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kDotRows; ++r) {
      tokens[t].sums[rows.first_sum + r] =
          rows.now[r].scale() * hn::GetLane(hn::SumOfLanes(Floats(), sums[t][r]));
    }
  }
}

/// Sets each token's sums to its products with `rows` of a weight that has `k` inputs.
template <RowFormat Row, class Element>
void dot_rows(const WeightData& weight, Range rows, std::int64_t k,
              std::span<const DotToken<Element>> tokens) {
  DotRows<Row> group{.next = rows_from<Row, kDotRows>(weight, rows, rows.begin),
                     .positions = Row::positions(k)};
  for (std::int64_t row = rows.begin; row < rows.end; row += kDotRows) {
    group.now = group.next;
    group.next = rows_from<Row, kDotRows>(weight, rows, row + kDotRows);
    group.first_sum = row - rows.begin;
    for_token_groups(static_cast<int>(tokens.size()), [&]<int kTokens>(int first) HWY_ATTR {
      dot_tile<kTokens>(group, &tokens[first]);
    });
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
