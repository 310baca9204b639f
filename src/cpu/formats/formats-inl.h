// What the kernels ask of a weight format, and the list of formats.
#if defined(LINFUSE_CPU_FORMATS_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_FORMATS_INL_H
#undef LINFUSE_CPU_FORMATS_FORMATS_INL_H
#else
#define LINFUSE_CPU_FORMATS_FORMATS_INL_H
#endif

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <tuple>

#include "core/problem.h"
#include "cpu/formats/codebook-inl.h"
#include "cpu/formats/dense-inl.h"
#include "cpu/formats/grouped-inl.h"
#include "cpu/formats/int8-inl.h"
#include "cpu/formats/lines-inl.h"
#include "cpu/pipeline.h"
#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

/// A row that gives any vector of weights, and its last few followed by zeros.
template <class Row>
concept ReadByVector = requires(const Row row, std::int64_t index) {
  { row.at(index) } -> std::same_as<Vec>;
  { row.last(index, index) } -> std::same_as<Vec>;
};

/// A row whose groups give the vectors of their blocks. A group may also have `inner`, a quicker
/// `at` for a block that is not its row's last.
template <class Row>
concept ReadByGroup = requires(const Row row, std::int64_t index, WidenedGroups table) {
  { row.group_size() } -> std::same_as<std::int64_t>;
  row.read_groups(Range{}, table);
  { table.at<typename Row::Group>(index).at(row.block(index), index) } -> std::same_as<Vec>;
};

/// Reads one row of W in the order in which it is stored, which may differ from the inputs' within
/// each block of kInputsPerBlock. x is staged in the same order.
template <class Row>
concept RowFormat = std::constructible_from<Row, const WeightData&, std::int64_t> &&
    (ReadByVector<Row> || ReadByGroup<Row>)&&requires(const Row row, const Problem& problem,
                                                      std::int64_t index) {
  // Whether this is the format of a problem's weight.
  { Row::reads(problem) } -> std::same_as<bool>;
  // How many positions hold K inputs, padding included, and which of them holds an input.
  { Row::positions(index) } -> std::same_as<std::int64_t>;
  { Row::position_of(index) } -> std::same_as<std::int64_t>;
  { Row::kInputsPerBlock } -> std::convertible_to<int>;
  // What the vectors lack.
  { row.scale() } -> std::same_as<float>;
  // What to prefetch for a position, and how many positions that covers.
  { row.address(index) } -> std::same_as<const void*>;
  { Row::kInputsPerLine } -> std::convertible_to<int>;
};

template <RowFormat... Row>
struct FormatList {
  static bool read(const Problem& problem) { return (Row::reads(problem) || ...); }

  /// Calls `visit.operator()<Row>()` with the first format that reads the problem's weight.
  template <class Visit>
  static HWY_INLINE void with_format_of(const Problem& problem, const Visit& visit) {
    std::ignore = ((Row::reads(problem) && (visit.template operator()<Row>(), true)) || ...);
  }
};

/// The more particular ones come first.
using Formats =
    FormatList<DenseRow<float>, DenseRow<Float16>, DenseRow<BFloat16>,
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
               GroupedRow<Int8Line>, GroupedRow<Int4Line>,
#endif
               Int8Row, GroupedRow<Int8Group>, GroupedRow<Int4Group>, GroupedRow<Fp8Group>,
               GroupedRow<CodebookGroup<Format::kMxfp4>>, GroupedRow<CodebookGroup<Format::kNvfp4>>,
               GroupedRow<CodebookGroup<Format::kNf4>>>;

/// Writes a token's `inputs`, a whole number of blocks, as fp32 in the order of `Row`. Those past
/// the end are 0.
template <RowFormat Row>
void stage_token(const StagedInputs& staged, std::int64_t token, Range inputs, float* to) {
  const Range present{inputs.begin, std::clamp(staged.inputs, inputs.begin, inputs.end)};
  widen(staged.source, token - staged.tokens.begin, present, to);
  std::fill(to + present.size(), to + inputs.size(), 0.0F);
  for (float* block = to; block < to + present.size(); block += Row::kInputsPerBlock) {
    std::array<float, Row::kInputsPerBlock> ordered;
#pragma GCC unroll 128
    for (int input = 0; input < Row::kInputsPerBlock; ++input)
      ordered[Row::position_of(input)] = block[input];
    std::copy(ordered.begin(), ordered.end(), block);
  }
}

/// `kCount` rows from `first` on, `step` apart. The last of `rows` stands in for those past it, so
/// that kernels need no code for fewer.
template <RowFormat Row, int kCount>
HWY_INLINE std::array<Row, kCount> rows_from(const WeightData& weight, Range rows,
                                             std::int64_t first, std::int64_t step = 1) {
  std::array<Row, kCount> group;
  for (int i = 0; i < kCount; ++i) group[i] = Row(weight, std::min(first + i * step, rows.end - 1));
  return group;
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
