// Making a Weight from another tool's codes and scales, which it keeps exactly.
#include <algorithm>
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

struct Shape {
  std::int64_t rows;
  std::int64_t k;
};

Shape shape_of(const TensorView& codes, const PackOptions& options) {
  const FormatInfo info = info_of(options.format);
  kCheck.range("words", static_cast<int>(options.words), 0, static_cast<int>(Words::kAwq));
  kCheck.axes("codes", codes, 2);
  if (options.words != Words::kNone && info.encoding != Encoding::kInteger) {
    kCheck.fail("words is set, expected none for ", options.format, " weights");
  }
  kCheck.dtype("codes", codes.dtype,
               options.words == Words::kNone ? info.code_dtype() : DType::kInt32);
  const int fields = 32 / info.bits;
  const auto with_inputs = [&](std::int64_t rows, std::int64_t count, int each) {
    if (options.k == 0) return Shape{rows, count * each};
    kCheck.range("k", options.k, (count - 1) * each + 1, count * each);
    return Shape{rows, options.k};
  };
  switch (options.words) {
    case Words::kNone: break;
    case Words::kCompressedTensors: return with_inputs(codes.sizes[0], codes.sizes[1], fields);
    case Words::kGptq: return with_inputs(codes.sizes[1], codes.sizes[0], fields);
    case Words::kAwq: return with_inputs(codes.sizes[1] * fields, codes.sizes[0], 1);
  }
  return with_inputs(codes.sizes[0], codes.sizes[1], 1);
}

/// Names the value in `row` that is not `valid`.
template <class Valid>
void refuse_in_row(std::string_view name, const TensorView& table, std::int64_t row, Stream stream,
                   const Valid& valid, std::string_view expected) {
  const HostTensor source(table, stream);
  std::int64_t group = 0;
  while (group + 1 < table.sizes[1] && valid(source.at(row, group))) ++group;
  kCheck.fail(name, " is ", source.at(row, group), " in row ", row, ", expected ", expected);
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
  if (options.g_idx && options.activations) {
    kCheck.fail("activations is set beside g_idx, expected groups in order");
  }
  const auto [rows, k] = shape_of(codes, options);
  kCheck.floating("scales", scales.dtype);
  check_gate(kCheck, options.gate, rows);
  const std::int64_t groups = count_groups(scales, k, options);
  kCheck.shape("scales", scales, {rows, groups});
  if (zeros) kCheck.shape("zeros", *zeros, {rows, groups});
  const Places places = options.g_idx ? places_of(*options.g_idx, k, groups, options) : Places{};

  WeightBuilder builder(codes, rows, k, options);
  builder.take_grids(scales, zeros);
  if (const auto row = builder.first_row_with(&RowFindings::bad_scale)) {
    const auto is_finite = [](float scale) { return std::isfinite(scale); };
    refuse_in_row("scales", scales, *row, options.stream, is_finite, "a finite value");
  }
  if (const auto row = builder.first_row_with(&RowFindings::bad_zero); row && zeros) {
    const auto is_zero = [&](float zero) { return is_zero_point(format, zero); };
    refuse_in_row("zeros", *zeros, *row, options.stream, is_zero,
                  concat("a whole number from ", -code_bias(format), " to ", code_bias(format)));
  }
  builder.add_codes(places);
  if (const auto row = builder.first_row_with(&RowFindings::bad_value)) {
    const auto [lowest, highest] = info_of(format).codes();
    kCheck.fail("codes has a value in row ", *row, " that ", format, " lacks, expected ", lowest,
                " to ", highest);
  }
  return builder.finish();
}

}  // namespace linfuse
