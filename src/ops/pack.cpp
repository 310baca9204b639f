// Making a Weight from a plain matrix.
#include "core/profiler_range.h"
#include "linfuse/weight.h"
#include "ops/describe_weight.h"
#include "ops/weight_builder.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"pack"};

}  // namespace

Weight pack(const TensorView& weight, const PackOptions& options) {
  const ProfilerRange range("pack");
  kCheck.axes("weight", weight, 2);
  kCheck.floating("weight", weight.dtype);
  check_scheme(kCheck,
               {options.format, options.group_size, options.zero_point, options.activations});
  check_gate(kCheck, options.gate, weight.sizes[0]);
  if (options.g_idx) kCheck.fail("g_idx is set, expected it only in pack_quantized");
  if (options.words != Words::kNone || options.k != 0) {
    kCheck.fail("words or k is set, expected those only in pack_quantized");
  }
  WeightBuilder builder(weight, weight.sizes[0], weight.sizes[1], options);
  if (options.format == Format::kDense) {
    builder.add_dense();
  } else {
    builder.fit_grids();
    if (const auto row = builder.first_row_with(&RowFindings::bad_value)) {
      kCheck.fail("weight has a NaN or an infinity in row ", *row,
                  ", expected finite values to quantise");
    }
    builder.add_codes();
  }
  return builder.finish();
}

}  // namespace linfuse
