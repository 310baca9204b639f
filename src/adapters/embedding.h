// An embedding's adapters. x · Aᵀ is a column of A, so there is only the expand.
#pragma once

#include <cmath>

#include "adapters/adjustment.h"

namespace linfuse {

struct EmbeddingLora {
  Problem problem;

  [[nodiscard]] LINFUSE_SHARED std::int64_t input_of(std::int64_t token) const {
    return load_index(problem.x.data, problem.x.dtype, token * problem.x.stride);
  }

  LINFUSE_SHARED void add(std::int64_t token, std::int64_t column) const {
    const AdapterData& adapters = problem.adapters;
    const std::int64_t id = adapters.id(token);
    if (id < 0) return;
    const std::int64_t input = input_of(token);
    if (!is_loaded(adapters, id) || input < 0 || input >= problem.k) {
      problem.out.store(token, column, NAN);
      return;
    }
    const int slice = slice_of_row(adapters, column);
    const std::int64_t* bounds = slice_bounds(adapters) + slice;
    const SliceEntry entry = slot_entries(adapters, id)[slice];
    const BLayout b = b_layout(problem.device.type, bounds[1] - bounds[0], entry.rank);
    const DType dtype = problem.out.dtype;
    float sum = 0.0F;
    for (int r = 0; r < entry.rank; ++r) {
      sum += load_float(entry.a, dtype, r * a_stride(problem.k) + input) *
             load_float(entry.b, dtype, b.index(column - bounds[0], r));
    }
    const Adjustment* adjustment = adjustment_of(problem, id, column);
    problem.out.store(token, column,
                      problem.residual.load(token, column) +
                          adjusted_sum(problem, adjustment, token, column, entry.scale * sum));
  }
};

}  // namespace linfuse
