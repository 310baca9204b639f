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
  kCheck.range("words", static_cast<int>(options.words), 0, static_cast<int>(Words::kHighFirst));
  check_matrices(kCheck, "codes", codes);
  const bool in_bytes = options.words == Words::kLowFirst || options.words == Words::kHighFirst;
  const bool in_words = options.words != Words::kNone && !in_bytes;
  if ((in_words && info.encoding != Encoding::kInteger) || (in_bytes && !info.has_codebook())) {
    kCheck.fail("words is set to a layout of ", in_bytes ? "4-bit floats" : "integers",
                ", expected none like that for ", options.format, " weights");
  }
  kCheck.dtype("codes", codes.dtype, in_words ? DType::kInt32 : info.code_dtype());
  const int fields = 32 / info.bits;
  const std::int64_t first = row_count(codes);
  const std::int64_t last = column_count(codes);
  const auto with_inputs = [&](std::int64_t rows, std::int64_t count, int each) {
    if (options.k == 0) return Shape{rows, count * each};
    kCheck.range("k", options.k, (count - 1) * each + 1, count * each);
    return Shape{rows, options.k};
  };
  switch (options.words) {
    case Words::kNone: break;
    case Words::kCompressedTensors: return with_inputs(first, last, fields);
    case Words::kGptq: return with_inputs(last, first, fields);
    case Words::kAwq: return with_inputs(last * fields, first, 1);
    case Words::kLowFirst:
    case Words::kHighFirst: return with_inputs(first, last, 2);
  }
  return with_inputs(first, last, 1);
}

/// Checks that `array` has `sizes`, after the experts' axis if `codes` has one. Returns it with
/// that axis and the next as one.
TensorView flattened(std::string_view name, TensorView array, const TensorView& codes,
                     std::initializer_list<std::int64_t> sizes) {
  if (codes.axes == 2) {
    kCheck.shape(name, array, sizes);
    return array;
  }
  std::vector expected{codes.sizes[0]};
  expected.insert(expected.end(), sizes);
  if (!std::ranges::equal(std::span(array.sizes).first(array.axes), expected)) {
    kCheck.fail(name, " has shape ", shape_text(array), ", expected ", list_text(expected));
  }
  const std::optional<std::int64_t> stride = array.elements() > 0 ? common_stride(array, 2) : 0;
  if (!stride) kCheck.fail(name, " is not evenly strided, expected a contiguous tensor");
  array.sizes[1] *= array.sizes[0];
  array.strides[1] = *stride;
  return without_axis(array, 0);
}

/// Names the value in `row` that is not `valid`.
template <class Valid>
void refuse_in_row(std::string_view name, const TensorView& table, std::int64_t row,
                   const WeightBuilder& builder, Stream stream, const Valid& valid,
                   std::string_view expected) {
  const HostTensor source(table, stream);
  std::int64_t group = 0;
  while (group + 1 < table.sizes[1] && valid(source.at(row, group))) ++group;
  kCheck.fail(name, " is ", source.at(row, group), " in ", builder.row_name(row), ", expected ",
              expected);
}

const char* scales_text(ScaleType type) {
  switch (type) {
    case ScaleType::kFloat: break;
    case ScaleType::kE8M0: return "a power of two from 2^-127 to 2^127";
    case ScaleType::kE4M3: return "a value of e4m3 that stays finite under the global scale";
  }
  return "a finite value";
}

/// A multiplier and a divisor for each row, or none if the format has none.
std::vector<float> global_scales_of(const TensorView& codes, std::int64_t rows,
                                    const PackOptions& options) {
  if (!info_of(options.format).has_global_scales()) {
    if (!options.global_scale && !options.global_divisor) return {};
    kCheck.fail("a global scale is set, expected none for ", options.format, " weights");
  }
  std::vector pairs(2 * batch_count(codes) * rows, 1.0F);
  const auto read = [&](std::string_view name, const TensorView& given, int half) {
    kCheck.floating(name, given.dtype);
    const HostTensor source(flattened(name, given, codes, {rows}), options.stream);
    for (std::int64_t row = 0; 2 * row < std::ssize(pairs); ++row) {
      const float value = pairs[2 * row + half] = source.at(row, 0);
      if (!std::isfinite(value) || (half == 1 && value == 0)) {
        kCheck.fail(name, " is ", value, ", expected a finite number", half == 1 ? " but 0" : "");
      }
    }
  };
  if (options.global_scale) read("global_scale", *options.global_scale, 0);
  if (options.global_divisor) read("global_divisor", *options.global_divisor, 1);
  return pairs;
}

std::int64_t count_groups(const TensorView& scales, std::int64_t k, const PackOptions& options) {
  if (options.group_size == 0) {
    if (options.g_idx) kCheck.fail("g_idx is given, expected a group_size with it");
    return 1;
  }
  const std::int64_t least = ceil_div(k, options.group_size);
  if (!options.g_idx) return least;
  if (options.activations) kCheck.fail("activations is set beside g_idx, expected groups in order");
  if (info_of(options.format).has_byte_scales()) {
    kCheck.fail("g_idx is given, expected none for ", options.format, " weights");
  }
  check_matrices(kCheck, "scales", scales);
  const std::int64_t most = std::min(kMaxSpareFactor * least, INT32_MAX / options.group_size);
  kCheck.range("the number of groups in scales", column_count(scales), least, most);
  return column_count(scales);
}

/// Brings the inputs of each group together, in their own order. `g_idx` has `k` for each expert.
Places places_of(const TensorView& g_idx, std::int64_t k, std::int64_t groups,
                 const PackOptions& options) {
  if (g_idx.dtype != DType::kInt32 && g_idx.dtype != DType::kInt64) {
    kCheck.fail("g_idx is ", g_idx.dtype, ", expected int32 or int64");
  }
  const HostTensor source(g_idx, options.stream);
  const std::int64_t group_size = options.group_size;
  std::vector<std::int64_t> members(groups);
  Places places{std::vector<std::int32_t>(g_idx.sizes[0]), groups * group_size};
  bool in_order = groups == ceil_div(k, group_size);
  for (std::int64_t input = 0; input < g_idx.sizes[0]; ++input) {
    if (input % k == 0) std::ranges::fill(members, 0);
    const std::int64_t group =
        load_index(source.view().data, g_idx.dtype, input * g_idx.strides[0]);
    kCheck.range("a group in g_idx", group, 0, groups - 1);
    if (members[group] == group_size) {
      kCheck.fail("g_idx has more than ", group_size, " inputs in group ", group,
                  ", expected at most group_size");
    }
    places.of_input[input] = static_cast<std::int32_t>(group * group_size + members[group]++);
    in_order = in_order && places.of_input[input] == input % k;
  }
  return in_order ? Places{} : places;
}

}  // namespace

Weight pack_quantized(const TensorView& codes, const TensorView& scales,
                      const std::optional<TensorView>& zeros, const PackOptions& given) {
  const ProfilerRange range("pack_quantized");
  const Format format = given.format;
  const FormatInfo info = info_of(format);
  if (format == Format::kDense) {
    kCheck.fail("format is not quantised, expected ", formats_that([](const FormatInfo& each) {
                  return each.encoding != Encoding::kNone;
                }));
  }
  const PackOptions options = checked_options(kCheck, given, zeros.has_value());
  const auto [rows, k] = shape_of(codes, options);
  if (info.scales != ScaleType::kE4M3 || scales.dtype != DType::kFloat8E4M3) {
    kCheck.floating("scales", scales.dtype);
  }
  check_gate(kCheck, options.gate, rows);
  const std::int64_t groups = count_groups(scales, k, options);
  const TensorView scale_table = flattened("scales", scales, codes, {rows, groups});
  const std::optional zero_table =
      zeros ? std::optional(flattened("zeros", *zeros, codes, {rows, groups})) : std::nullopt;
  const Places places =
      options.g_idx ? places_of(flattened("g_idx", *options.g_idx, codes, {k}), k, groups, options)
                    : Places{};

  WeightBuilder builder(codes, rows, k, options);
  builder.take_grids(scale_table, zero_table, global_scales_of(codes, rows, options));
  if (const auto row = builder.first_row_with(&RowFindings::bad_scale)) {
    const auto is_scale = [&](float scale) { return info.is_scale(scale); };
    refuse_in_row("scales", scale_table, *row, builder, options.stream, is_scale,
                  scales_text(info.scales));
  }
  if (const auto row = builder.first_row_with(&RowFindings::bad_zero); row && zero_table) {
    const auto is_zero = [&](float zero) { return is_zero_point(format, zero); };
    refuse_in_row("zeros", *zero_table, *row, builder, options.stream, is_zero,
                  concat("a whole number from ", -code_bias(format), " to ", code_bias(format)));
  }
  builder.add_codes(places);
  if (const auto row = builder.first_row_with(&RowFindings::bad_value)) {
    const auto [lowest, highest] = info.has_codebook() ? FormatInfo::Range{0, 15} : info.codes();
    kCheck.fail("codes has a value in ", builder.row_name(*row), " that ", format,
                " lacks, expected ", lowest, " to ", highest);
  }
  return builder.finish();
}

}  // namespace linfuse
