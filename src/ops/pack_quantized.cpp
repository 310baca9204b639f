// Making a Weight from another tool's codes and scales, which it keeps exactly.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <iterator>

#include "core/profiler_range.h"
#include "formats/codes.h"
#include "linfuse/weight.h"
#include "ops/describe_weight.h"
#include "ops/weight_builder.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"pack_quantized"};

/// Every group takes room for `group_size` codes, however few members `g_idx` gives it.
constexpr std::int64_t kMaxSpareFactor = 64;

/// Reads a value for each row and group, and refuses any that is not `valid`.
template <class Valid>
GroupTable read_table(std::string_view name, const TensorView& tensor, std::int64_t rows,
                      std::int64_t groups, Stream stream, const Valid& valid,
                      std::string_view expected) {
  kCheck.shape(name, tensor, {rows, groups});
  const HostTensor source(tensor, stream);
  GroupTable table(rows, groups);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t group = 0; group < groups; ++group) {
      const float value = table.at(row, group) = source.at(row, group);
      if (!valid(value)) kCheck.fail(name, " is ", value, " in row ", row, ", expected ", expected);
    }
  }
  return table;
}

std::int64_t count_groups(const TensorView& scales, std::int64_t k, const PackOptions& options) {
  if (options.group_size == 0) {
    if (options.g_idx) kCheck.fail("g_idx is given, expected a group_size with it");
    return 1;
  }
  const std::int64_t least = ceil_div(k, options.group_size);
  if (!options.g_idx) return least;
  kCheck.axes("scales", scales, 2);
  const std::int64_t most = std::min(kMaxSpareFactor * least, INT32_MAX / options.group_size);
  kCheck.range("the number of groups in scales", scales.sizes[1], least, most);
  return scales.sizes[1];
}

/// Brings the inputs of each group together, in their own order.
Places places_of(const TensorView& g_idx, std::int64_t k, std::int64_t groups,
                 const PackOptions& options) {
  kCheck.shape("g_idx", g_idx, {k});
  if (g_idx.dtype != DType::kInt32 && g_idx.dtype != DType::kInt64) {
    kCheck.fail("g_idx is ", g_idx.dtype, ", expected int32 or int64");
  }
  const HostTensor source(g_idx, options.stream);
  const std::int64_t group_size = options.group_size;
  std::vector<std::int64_t> members(groups);
  Places places{std::vector<std::int32_t>(k), groups * group_size};
  bool in_order = groups == ceil_div(k, group_size);
  for (std::int64_t input = 0; input < k; ++input) {
    const std::int64_t group =
        load_index(source.view().data, g_idx.dtype, input * g_idx.strides[0]);
    kCheck.range("a group in g_idx", group, 0, groups - 1);
    if (members[group] == group_size) {
      kCheck.fail("g_idx has more than ", group_size, " inputs in group ", group,
                  ", expected at most group_size");
    }
    places.of_input[input] = static_cast<std::int32_t>(group * group_size + members[group]++);
    in_order = in_order && places.of_input[input] == input;
  }
  return in_order ? Places{} : places;
}

void add_codes(WeightBuilder& builder, Format format, const GroupTable& scales,
               const GroupTable& zeros, const Places& places) {
  const float lowest = info_of(format).codes().lowest;
  const float highest = info_of(format).codes().highest;
  std::atomic<std::int64_t> bad_row = -1;
  builder.add_codes(
      [&](std::int64_t row, std::span<float> codes) {
        const auto is_code = [&](float code) { return lowest <= code && code <= highest; };
        if (std::ranges::all_of(codes, is_code)) return;
        bad_row = row;
        std::ranges::fill(codes, 0.0F);
      },
      scales, zeros, places);
  if (bad_row >= 0) {
    kCheck.fail("codes has a value in row ", bad_row.load(), " that ", format, " lacks, expected ",
                lowest, " to ", highest);
  }
}

}  // namespace

Weight pack_quantized(const TensorView& codes, const TensorView& scales,
                      const std::optional<TensorView>& zeros, const PackOptions& options) {
  const ProfilerRange range("pack_quantized");
  const Format format = options.format;
  if (format == Format::kDense)
    kCheck.fail("format is not quantised, expected ", formats_that([](const FormatInfo& info) {
                  return info.encoding != Encoding::kNone;
                }));
  check_scheme(kCheck, {format, options.group_size, zeros.has_value(), options.activations});
  kCheck.axes("codes", codes, 2);
  kCheck.dtype("codes", codes.dtype, info_of(format).code_dtype());
  kCheck.floating("scales", scales.dtype);
  const std::int64_t rows = codes.sizes[0];
  const std::int64_t k = codes.sizes[1];
  check_gate(kCheck, options.gate, rows);
  const std::int64_t groups = count_groups(scales, k, options);

  const auto is_finite = [](float scale) { return std::isfinite(scale); };
  const auto is_zero = [&](float zero) { return is_zero_point(format, zero); };
  const int bound = code_bias(format);
  const GroupTable scale_table =
      read_table("scales", scales, rows, groups, options.stream, is_finite, "a finite value");
  const GroupTable zero_table =
      zeros ? read_table("zeros", *zeros, rows, groups, options.stream, is_zero,
                         concat("a whole number from ", -bound, " to ", bound))
            : GroupTable(0, 0);
  const Places places = options.g_idx ? places_of(*options.g_idx, k, groups, options) : Places{};

  WeightBuilder builder(codes, options);
  add_codes(builder, format, scale_table, zero_table, places);
  builder.add_scales(scale_table, scales.dtype);
  if (zeros) builder.add_zeros(zero_table);
  builder.add_places(places);
  return builder.finish();
}

}  // namespace linfuse
