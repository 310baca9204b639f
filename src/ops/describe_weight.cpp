#include "ops/describe_weight.h"

#include <cmath>

#include "formats/code_layout.h"

namespace linfuse {
namespace {

constexpr std::int64_t kMaxGroupSize = 1 << 20;

void check_activations(const Check& check, const Scheme& scheme,
                       const ActivationQuantization& activations) {
  if (!info_of(scheme.format).quantizes_inputs || activations.format != scheme.format) {
    check.fail("activations is ", activations.format, " beside ", scheme.format,
               " weights, expected one format for both: ",
               formats_that([](const FormatInfo& info) { return info.quantizes_inputs; }));
  }
  if (scheme.zero_point) check.fail("activations is set beside zero points, expected none");
  if (scheme.group_size > 0) {
    if (scheme.format != Format::kFp8 || scheme.group_size != kInputGroup) {
      check.fail("activations is set beside ", scheme.format, " in groups of ", scheme.group_size,
                 ", expected one scale a row, or fp8 in groups of ", kInputGroup);
    }
    if (activations.scale) {
      check.fail(
          "activation_scale is set beside a group_size, expected none: each group of x gets "
          "its own");
    }
  }
  if (const std::optional<float> scale = activations.scale;
      scale && !(std::isnormal(*scale) && *scale > 0)) {
    check.fail("activation_scale is ", *scale, ", expected a positive, finite number");
  }
}

Rows describe_array(const Check& check, std::string_view name, const TensorView& values,
                    const TensorView& codes, std::initializer_list<std::int64_t> shape) {
  check.shape(name, values, shape);
  check.device(name, values.device, codes.device);
  check.row_major(name, values);
  return rows_of(values);
}

void describe_codes(const Check& check, const WeightView& weight, WeightData& data) {
  const TensorView& codes = weight.parts[0];
  const FormatInfo info = info_of(weight.format);
  const std::optional<Seal::Facts> facts = weight.seal.facts(weight);
  if (!facts || weight.part_count != 1 || !weight.scales ||
      weight.global_scales.has_value() != info.has_global_scales() ||
      (weight.places && (!data.grouped() || weight.activations)) ||
      (codes.elements() > 0 && !rows_of(codes).aligned_to(kRunBytes))) {
    check.fail("weight is not a packed ", weight.format, " weight, expected the result of pack");
  }
  data.unsettled = !facts->settled;
  data.exceeds_float16 = !facts->fits_float16;
  const std::int64_t rows = codes.sizes[0];
  std::int64_t groups = data.grouped() ? ceil_div(weight.k, weight.group_size) : 1;
  if (weight.places) {
    groups = codes.sizes[1] / code_row_bytes(weight.format, true, weight.group_size);
    check.dtype("weight's places", weight.places->dtype, DType::kInt32);
    data.places = static_cast<const std::int32_t*>(
        describe_array(check, "weight's places", *weight.places, codes, {weight.k}).data);
    data.place_count = groups * weight.group_size;
  }
  check.dtype("weight's codes", codes.dtype, DType::kInt8);
  if (rows > 0) {
    const std::int64_t bytes = code_row_bytes(weight.format, data.grouped(), data.depth(weight.k));
    check.shape("weight's codes", codes, {rows, bytes});
  }
  const auto per_group = [&](std::string_view name, const TensorView& values) {
    if (info.has_byte_scales()) {
      check.dtype(name, values.dtype, DType::kInt8);
    } else {
      check.floating(name, values.dtype);
    }
    return data.grouped() ? describe_array(check, name, values, codes,
                                           {rows, table_columns(weight.format, groups)})
                          : describe_array(check, name, values, codes, {rows});
  };
  data.scales = per_group("weight's scales", *weight.scales);
  // A caller's view may leave out the activations, or skip rows.
  data.has_block_scales = facts->has_block_scales && data.quantizes_inputs && data.grouped() &&
                          data.scales.stride == table_columns(weight.format, groups);
  if (weight.zeros) data.zeros = per_group("weight's zeros", *weight.zeros);
  if (!weight.global_scales) return;
  constexpr std::string_view kName = "weight's global scales";
  check.dtype(kName, weight.global_scales->dtype, DType::kFloat32);
  const Rows pairs = describe_array(check, kName, *weight.global_scales, codes, {rows, 2});
  if (pairs.stride != 2) check.fail(kName, " are not contiguous, expected the result of pack");
  data.global_scales = static_cast<const float*>(pairs.data);
}

}  // namespace

std::string formats_that(bool (*hold)(const FormatInfo&)) {
  std::string text;
  for (const Format format : kFormats) {
    if (hold(info_of(format))) text += concat(text.empty() ? "" : ", ", format);
  }
  const std::size_t last = text.rfind(", ");
  return last == std::string::npos ? text : text.replace(last, 2, " or ");
}

void check_scheme(const Check& check, const Scheme& scheme) {
  check.range("format", static_cast<int>(scheme.format), 0, std::ssize(kFormats) - 1);
  const bool dense = scheme.format == Format::kDense;
  if (scheme.zero_point && !info_of(scheme.format).has_zero_points()) {
    check.fail("zero_point is set, expected none for ", scheme.format, " weights");
  }
  const std::int64_t size = scheme.group_size;
  if (dense && size != 0) check.fail("group_size is ", size, ", expected none for a dense weight");
  if (const FormatInfo info = info_of(scheme.format); info.has_byte_scales()) {
    if (size != info.group_size) {
      check.fail("group_size is ", size, ", expected ", info.group_size, " for ", scheme.format);
    }
  } else if (size < 0 || size > kMaxGroupSize || size % kBlockInputs != 0 ||
             (size == 0 && info.group_size > 0)) {
    check.fail("group_size is ", size, ", expected a multiple of 32, up to ", kMaxGroupSize);
  }
  if (scheme.activations) check_activations(check, scheme, *scheme.activations);
}

PackOptions checked_options(const Check& check, PackOptions options, bool zero_point) {
  if (options.group_size == 0) options.group_size = info_of(options.format).group_size;
  check_scheme(check, {options.format, options.group_size, zero_point, options.activations});
  return options;
}

void check_matrices(const Check& check, std::string_view name, const TensorView& tensor) {
  if (tensor.axes == 2) return;
  if (tensor.axes != 3) {
    check.fail(name, " has shape ", shape_text(tensor), ", expected 2 axes, or 3 for experts");
  }
  check.range("the number of experts", tensor.sizes[0], 1, kMaxExperts);
}

void check_gate(const Check& check, Gate gate, std::int64_t rows) {
  check.range("gate", static_cast<int>(gate), 0, static_cast<int>(Gate::kInterleaved));
  if (gate != Gate::kNone && rows % 2 != 0) {
    check.fail("weight has ", rows, " rows, expected an even number for a gate");
  }
}

WeightData describe(const Check& check, const WeightView& weight) {
  check.range("the number of matrices in weight", weight.part_count, 1, WeightView::kMaxParts);
  check_scheme(check,
               {weight.format, weight.group_size, weight.zeros.has_value(), weight.activations});
  if (weight.experts()) {
    check.fail("weight has shape [", weight.parts[0].sizes[0], ", ", weight.rows(), ", ", weight.k,
               "], expected [N, K]; moe runs experts");
  }
  WeightData data{.format = weight.format,
                  .part_count = weight.part_count,
                  .group_size = static_cast<int>(weight.group_size),
                  .quantizes_inputs = weight.activations.has_value(),
                  .input_scale = weight.activations ? weight.activations->scale.value_or(0) : 0};
  std::int64_t rows = 0;
  for (int index = 0; index < weight.part_count; ++index) {
    const TensorView& part = weight.parts[index];
    check.axes("weight", part, 2);
    check.row_major("weight", part);
    check.device("weight", part.device, weight.parts[0].device);
    if (weight.format == Format::kDense) {
      check.floating("weight", part.dtype);
      check.dtype("weight", part.dtype, weight.parts[0].dtype);
      check.shape("weight", part, {part.sizes[0], weight.k});
    }
    rows += part.sizes[0];
    const Rows matrix = rows_of(part);
    data.parts[index] = {matrix.row(0), matrix.stride_bytes(), rows};
  }
  check_gate(check, weight.gate, rows);
  if (weight.format != Format::kDense) describe_codes(check, weight, data);
  return data;
}

WeightData describe_experts(const Check& check, std::string_view name, const WeightView& weight) {
  if (!weight.experts()) {
    check.fail(name, " has shape [", weight.rows(), ", ", weight.k, "], expected [E, N, K]");
  }
  const TensorView& matrices = weight.parts[0];
  check_matrices(check, name, matrices);
  check.row_major(name, matrices);
  WeightData data = describe(check, weight.expert(0));
  for (const auto& array : {weight.scales, weight.zeros, weight.places, weight.global_scales}) {
    if (array && array->elements() > 1 && common_stride(*array, array->axes) != 1) {
      check.fail(name, " is not a packed weight, expected the result of pack");
    }
  }
  data.parts[0].stride_bytes = rows_of(matrices).stride_bytes();
  data.parts[0].end_row *= matrices.sizes[0];
  if (weight.format != Format::kDense && data.parts[0].stride_bytes % kRunBytes != 0) {
    check.fail(name, " is not a packed weight, expected the result of pack");
  }
  return data;
}

}  // namespace linfuse
