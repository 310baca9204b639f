// Dot products of a few tokens with many rows, with vectors along K. Weights are converted in
// registers and read from memory once.
#if defined(LINFUSE_CPU_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_DOT_INL_H
#undef LINFUSE_CPU_DOT_INL_H
#else
#define LINFUSE_CPU_DOT_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "cpu/formats/formats-inl.h"
#include "cpu/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

inline constexpr int kDotRows = kVectorsPerToken;

template <RowFormat Row>
inline constexpr int kMaxDotTokens = kMaxTokensInRegisters;

/// Each row's group keeps registers of its own, and int4 takes twice as long once they spill.
template <class Group>
inline constexpr int kMaxDotTokens<GroupedRow<Group>> = std::min(kMaxTokensInRegisters,
                                                                 Group::kMaxTokens);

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

/// Adds one vector of products to every sum.
template <int kTokens, class OfRow, class OfToken>
HWY_INLINE void dot_step(const OfRow& of_row, const OfToken& of_token,
                         RegisterTile<kTokens, kDotRows>& sums) {
  Vec inputs[kTokens];
  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) inputs[t] = of_token(t);
  LINFUSE_UNROLL
  for (int r = 0; r < kDotRows; ++r) {
    const Vec weights = of_row(r);
    LINFUSE_UNROLL
    for (int t = 0; t < kTokens; ++t) sums[t][r] = hn::MulAdd(weights, inputs[t], sums[t][r]);
  }
}

template <int kTokens, ReadByVector Row, class Element>
HWY_INLINE void add_products(const DotRows<Row>& group, const DotToken<Element>* tokens,
                             RegisterTile<kTokens, kDotRows>& sums) {
  std::int64_t k = 0;
  const auto whole_row = [&](int r) HWY_ATTR { return group.rows[r].at(k); };
  const auto whole_token = [&](int t) HWY_ATTR { return tokens[t].inputs.at(k); };

  while (k + Row::kInputsPerLine <= group.positions) {
    for (const Row& row : group.rows) prefetch_to_l1(row.address(k), kStreamAheadBytes);
    const std::int64_t line_end = k + Row::kInputsPerLine;
#pragma GCC unroll 2
    for (; k < line_end; k += kLanes) dot_step<kTokens>(whole_row, whole_token, sums);
  }
  for (; k + kLanes <= group.positions; k += kLanes) {
    dot_step<kTokens>(whole_row, whole_token, sums);
  }
  if (const std::int64_t left = group.positions - k; left > 0) {
    dot_step<kTokens>([&](int r) HWY_ATTR { return group.rows[r].last(k, left); },
                      [&](int t) HWY_ATTR { return tokens[t].inputs.last(k, left); }, sums);
  }
}

/// Adds the block at position `k`. `kInner` says that the rows go on after it.
template <int kTokens, bool kInner, ReadByGroup Row, class Element>
HWY_INLINE void add_block(const DotRows<Row>& group, const typename Row::Group (&scaled)[kDotRows],
                          std::int64_t k, const DotToken<Element>* tokens,
                          RegisterTile<kTokens, kDotRows>& sums) {
  if (Row::kInputsPerBlock == Row::kInputsPerLine || k % Row::kInputsPerLine == 0) {
    LINFUSE_UNROLL
    for (const Row& row : group.rows) prefetch_to_l1(row.address(k), kStreamAheadBytes);
  }
  LINFUSE_UNROLL
  for (std::int64_t v = 0; v < Row::kInputsPerBlock / kLanes; ++v) {
    const auto of_row = [&](int r) HWY_ATTR {
      if constexpr (kInner) return scaled[r].inner(group.rows[r].block(k), v);
      return scaled[r].at(group.rows[r].block(k), v);
    };
    const auto of_token = [&](int t) HWY_ATTR {
      return DenseRow<Element>(tokens[t].inputs.address(k)).at(v * kLanes);
    };
    dot_step<kTokens>(of_row, of_token, sums);
  }
}

/// One loop over the blocks, as a loop for each group costs too much where groups are short.
template <int kTokens, ReadByGroup Row, class Element>
HWY_INLINE void add_products(const DotRows<Row>& group, const DotToken<Element>* tokens,
                             RegisterTile<kTokens, kDotRows>& sums) {
  using Group = typename Row::Group;
  constexpr bool kHasInner = requires { &Group::inner; };
  const std::int64_t group_size = group.rows[0].group_size();
  const Range all_groups{0, ceil_div(group.positions, group_size)};
  for (std::int64_t first = 0; first < all_groups.end; first += WidenedGroups::kGroups) {
    const Range groups = all_groups.piece(first, WidenedGroups::kGroups);
    WidenedGroups tables[kDotRows];
    for (int r = 0; r < kDotRows; ++r) group.rows[r].read_groups(groups, tables[r]);

    Group scaled[kDotRows];
    std::int64_t k = first * group_size;
    std::int64_t group_end = k;
    std::int64_t index = 0;
    const auto next_group = [&]() HWY_ATTR {
      LINFUSE_UNROLL
      for (int r = 0; r < kDotRows; ++r) scaled[r] = tables[r].template at<Group>(index);
      ++index;
      group_end += group_size;
    };
    next_group();
    const std::int64_t end = std::min(groups.end * group_size, group.positions);
    if constexpr (kHasInner) {
      while (k + Row::kInputsPerBlock < end) {
        add_block<kTokens, true>(group, scaled, k, tokens, sums);
        k += Row::kInputsPerBlock;
        if (k == group_end) next_group();
      }
      add_block<kTokens, false>(group, scaled, k, tokens, sums);
    } else {
      for (; k < end; k += Row::kInputsPerBlock) {
        if (k == group_end) next_group();
        add_block<kTokens, false>(group, scaled, k, tokens, sums);
      }
    }
  }
}

template <int kTokens, RowFormat Row, class Element>
HWY_NOINLINE void dot_tile(const DotRows<Row>& group, const DotToken<Element>* tokens) {
  RegisterTile<kTokens, kDotRows> sums;
  clear(sums);
  add_products<kTokens>(group, tokens, sums);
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
    for_token_groups<kMaxDotTokens<Row>>(
        static_cast<int>(tokens.size()),
        [&]<int kTokens>(int first) HWY_ATTR { dot_tile<kTokens>(group, &tokens[first]); });
  }
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
