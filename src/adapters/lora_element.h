// The adapter's part of one output, for the paths where speed does not matter.
#pragma once

#include <cstdint>

#include "adapters/adjustment.h"
#include "core/problem.h"

namespace linfuse {

/// The plain kernels keep x · Aᵀ as fp32 [tokens, slices, max_rank].
LINFUSE_SHARED std::int64_t shrunk_index(const AdapterData& adapters, std::int64_t token,
                                         int slice) {
  return (token * adapters.slices + slice) * adapters.max_rank;
}

/// What the loaded adapter `id` makes of the `base` product of `token` and W's `row`.
LINFUSE_SHARED float adapted_element(const Problem& problem, const float* shrunk, std::int64_t id,
                                     std::int64_t token, std::int64_t row, float base) {
  const AdapterData& adapters = problem.adapters;
  const int slice = slice_of_row(adapters, row);
  const std::int64_t* bounds = slice_bounds(adapters) + slice;
  const SliceEntry entry = slot_entries(adapters, id)[slice];
  const BLayout b = b_layout(problem.device.type, bounds[1] - bounds[0], entry.rank);
  const float* values = shrunk + shrunk_index(adapters, token, slice);
  float sum = 0.0F;
  for (int r = 0; r < entry.rank; ++r) {
    sum += values[r] * load_float(entry.b, problem.x.dtype, b.index(row - bounds[0], r));
  }
  return adjusted_sum(problem, adjustment_of(problem, id, row), token, row,
                      base + entry.scale * sum);
}

}  // namespace linfuse
