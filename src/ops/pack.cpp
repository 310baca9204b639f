// Making a Weight from a plain matrix.
#include "core/profiler_range.h"
#include "linfuse/weight.h"
#include "ops/describe_weight.h"
#include "ops/weight_builder.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"pack"};

}  // namespace

Weight pack(const TensorView& weight, const PackOptions& given) {
  const ProfilerRange range("pack");
  check_matrices(kCheck, "weight", weight);
  kCheck.floating("weight", weight.dtype);
  const PackOptions options = checked_options(kCheck, given, given.zero_point);
  check_gate(kCheck, options.gate, row_count(weight));
  if (options.g_idx) kCheck.fail("g_idx is set, expected it only in pack_quantized");
  if (options.words != Words::kNone || options.k != 0) {
    kCheck.fail("words or k is set, expected those only in pack_quantized");
  }
  if (options.global_scale || options.global_divisor) {
    kCheck.fail("a global scale is set, expected it only in pack_quantized");
  }
  WeightBuilder builder(weight, row_count(weight), column_count(weight), options);
  if (options.format == Format::kDense) {
    builder.add_dense();
  } else {
    builder.fit_grids();
    if (const auto row = builder.first_row_with(&RowFindings::bad_value)) {
      kCheck.fail("weight has a NaN or an infinity in ", builder.row_name(*row),
                  ", expected finite values to quantise");
    }
    builder.add_codes();
  }
  return builder.finish();
}

}  // namespace linfuse
