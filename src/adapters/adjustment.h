// An adapter's gain and bias, which DoRA and `lora_bias` need. Few adapters have them, so kernels
// apply them in a step of their own, an element at a time.
#pragma once

#include <cmath>
#include <cstdint>

#include "adapters/pool_table.h"
#include "core/problem.h"

namespace linfuse {

/// Of W's `row`, under the loaded adapter `id`; null if its slice has none.
LINFUSE_SHARED const Adjustment* adjustment_of(const Problem& problem, std::int64_t id,
                                               std::int64_t row) {
  const int slice = slice_of_row(problem.adapters, row);
  const SliceEntry& entry = slot_entries(problem.adapters, id)[slice];
  if (!entry.adjusted) return nullptr;
  return adjustment_at(entry, static_cast<int>(row - slice_bounds(problem.adapters)[slice + 1]));
}

/// `sum` is the base product plus the adapter's, without the layer's bias. In `add_lora`, y is the
/// base product and is added later, so here it gets only the rest of its gain.
LINFUSE_SHARED float adjusted_sum(const Problem& problem, const Adjustment* adjustment,
                                  std::int64_t token, std::int64_t output, float sum) {
  if (adjustment == nullptr) return sum;
  const float y = problem.has_base() ? 0.0F : problem.residual.load(token, output);
  // A masked logit must stay -inf, which a difference of infinities would not.
  const bool stays = std::isinf(y) && adjustment->gain > 0.0F;
  return adjustment->gain * sum + (stays ? 0.0F : (adjustment->gain - 1.0F) * y) + adjustment->bias;
}

}  // namespace linfuse
