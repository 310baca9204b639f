// Making a Weight from a plain matrix.
#include <algorithm>
#include <cmath>
#include <iterator>

#include "core/profiler_range.h"
#include "formats/quantize.h"
#include "linfuse/weight.h"
#include "ops/describe_weight.h"
#include "ops/weight_builder.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"pack"};

void add_quantized(WeightBuilder& builder, const TensorView& weight, const PackOptions& options) {
  const std::int64_t k = weight.sizes[1];
  const bool grouped = options.group_size > 0;
  const std::int64_t group_size = grouped ? options.group_size : k;
  const DType scale_dtype = grouped ? weight.dtype : DType::kFloat32;
  GroupTable scales(weight.sizes[0], grouped ? ceil_div(k, group_size) : 1);
  GroupTable zeros(options.zero_point ? weight.sizes[0] : 0, scales.groups);
  builder.add_codes(
      [&](std::int64_t row, std::span<float> values) {
        if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
          scales.at(row, 0) = NAN;  // reported below, outside the parallel loop
          std::ranges::fill(values, 0.0F);
          return;
        }
        for (std::int64_t group = 0; group < scales.groups; ++group) {
          const std::int64_t first = group * group_size;
          const std::span members = values.subspan(first, std::min(group_size, k - first));
          const Grid grid = fit_grid(members, options.format, options.zero_point, scale_dtype);
          round_to_codes(members, options.format, grid);
          scales.at(row, group) = grid.scale;
          if (options.zero_point) zeros.at(row, group) = grid.zero;
        }
      },
      scales, zeros);
  const auto bad =
      std::ranges::find_if(scales.values, [](float scale) { return std::isnan(scale); });
  if (bad != scales.values.end()) {
    kCheck.fail("weight has a NaN or an infinity in row ",
                (bad - scales.values.begin()) / scales.groups,
                ", expected finite values to quantise");
  }
  builder.add_scales(scales, scale_dtype);
  if (options.zero_point) builder.add_zeros(zeros);
}

}  // namespace

Weight pack(const TensorView& weight, const PackOptions& options) {
  const ProfilerRange range("pack");
  kCheck.axes("weight", weight, 2);
  kCheck.floating("weight", weight.dtype);
  check_scheme(kCheck,
               {options.format, options.group_size, options.zero_point, options.activations});
  check_gate(kCheck, options.gate, weight.sizes[0]);
  if (options.g_idx) kCheck.fail("g_idx is set, expected it only in pack_quantized");
  WeightBuilder builder(weight, options);
  if (options.format == Format::kDense) {
    builder.add_dense();
  } else {
    add_quantized(builder, weight, options);
  }
  return builder.finish();
}

}  // namespace linfuse
