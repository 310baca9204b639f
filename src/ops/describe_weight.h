// Validating a weight, and the ways in which one may be quantised.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/check.h"
#include "core/footprint.h"
#include "core/problem.h"
#include "formats/format_info.h"

namespace linfuse {

/// The names of those formats, as in "int8 or fp8".
std::string formats_that(bool (*hold)(const FormatInfo&));

struct Scheme {
  Format format;
  std::int64_t group_size;
  bool zero_point;
  std::optional<ActivationQuantization> activations;
};

void check_scheme(const Check& check, const Scheme& scheme);

/// `options`, with the format's own group size if they name none.
PackOptions checked_options(const Check& check, PackOptions options, bool zero_point);

/// Checks that `tensor` is a matrix, or one for each expert.
void check_matrices(const Check& check, std::string_view name, const TensorView& tensor);

/// Checks that `rows` rows can be paired up as `gate` asks.
void check_gate(const Check& check, Gate gate, std::int64_t rows);

/// Checks that the parts of `weight` agree with each other.
WeightData describe(const Check& check, const WeightView& weight);

/// As one matrix, with each expert's rows after the last one's, and its `places` likewise.
WeightData describe_experts(const Check& check, std::string_view name, const WeightView& weight);

/// Calls `visit` with the memory of each of the weight's arrays.
template <class Visit>
void for_each_footprint(const WeightData& weight, std::int64_t k, DType dense_dtype,
                        const Visit& visit, int experts = 1) {
  std::int64_t rows = 0;
  for (const WeightData::Part& part : std::span(weight.parts, weight.part_count)) {
    const Rows bytes{const_cast<std::byte*>(part.data), part.stride_bytes, DType::kInt8};
    const bool dense = weight.format == Format::kDense;
    visit(Footprint(bytes, part.end_row - rows, dense ? k * size_of(dense_dtype) : bytes.stride));
    rows = part.end_row;
  }
  for (const Rows& table : {weight.scales, weight.zeros}) {
    visit(weight.grouped() ? Footprint(table, rows, table.stride) : Footprint(table, 1, rows));
  }
  visit(Footprint({const_cast<std::int32_t*>(weight.places), k, DType::kInt32}, experts, k));
  visit(Footprint({const_cast<float*>(weight.global_scales), 2, DType::kFloat32}, rows, 2));
}

}  // namespace linfuse
