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

/// Rows that are multiplied together. They lie a quarter of the range apart, so memory is read as
/// four long streams. Neighbouring rows, prefetched a group ahead, took 10 to 50% longer at one
/// token.
template <RowFormat Row>
struct DotRows {
  std::array<Row, kDotRows> rows;
  std::int64_t positions;
  std::int64_t first_sum;
  std::int64_t sum_step;
};

/// About what a stream consumes during one trip to memory; 512 to 2048 measured alike.
inline constexpr int kStreamAheadBytes = 1024;

/// Adds one vector of products to every sum. `read` takes a vector from a row or a token.
template <int kTokens, class Row, class Element, class Read>
HWY_INLINE void dot_step(const std::array<Row, kDotRows>& rows, const DotToken<Element>* tokens,
                         const Read& read, RegisterTile<kTokens, kDotRows>& sums) {
  Vec inputs[kTokens];
  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) inputs[t] = read(tokens[t].inputs);
  LINFUSE_UNROLL
  for (int r = 0; r < kDotRows; ++r) {
    const Vec weights = read(rows[r]);
    LINFUSE_UNROLL
    for (int t = 0; t < kTokens; ++t) sums[t][r] = hn::MulAdd(weights, inputs[t], sums[t][r]);
  }
}

template <int kTokens, RowFormat Row, class Element>
HWY_NOINLINE void dot_tile(const DotRows<Row>& group, const DotToken<Element>* tokens) {
  RegisterTile<kTokens, kDotRows> sums;
  clear(sums);
  std::int64_t k = 0;
  const auto whole_vector = [&k](const auto& row) HWY_ATTR { return row.at(k); };
  const auto last_vector = [&](const auto& row)
                               HWY_ATTR { return row.last(k, group.positions - k); };

  while (k + Row::kInputsPerLine <= group.positions) {
    for (const Row& row : group.rows) prefetch_to_l1(row.address(k), kStreamAheadBytes);
    const std::int64_t line_end = k + Row::kInputsPerLine;
#pragma GCC unroll 2
    for (; k < line_end; k += kLanes) dot_step<kTokens>(group.rows, tokens, whole_vector, sums);
  }
  for (; k + kLanes <= group.positions; k += kLanes) {
    dot_step<kTokens>(group.rows, tokens, whole_vector, sums);
  }
  if (k < group.positions) dot_step<kTokens>(group.rows, tokens, last_vector, sums);

  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    LINFUSE_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      tokens[t].sums[group.first_sum + r * group.sum_step] =
          group.rows[r].scale() * hn::GetLane(hn::SumOfLanes(Floats(), sums[t][r]));
    }
  }
}

/// Sets each token's sums to its products with `rows` of a weight that has `k` inputs.
template <RowFormat Row, class Element>
void dot_rows(const WeightData& weight, Range rows, std::int64_t k,
              std::span<const DotToken<Element>> tokens) {
  const std::int64_t groups = ceil_div(rows.size(), kDotRows);
  for (std::int64_t index = 0; index < groups; ++index) {
    const DotRows<Row> group{
        .rows = rows_from<Row, kDotRows>(weight, rows, rows.begin + index, groups),
        .positions = Row::positions(k),
        .first_sum = index,
        .sum_step = groups};
    for_token_groups(static_cast<int>(tokens.size()), [&]<int kTokens>(int first) HWY_ATTR {
      dot_tile<kTokens>(group, &tokens[first]);
    });
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
