// From a layer's sums to one output element. Tuned kernels do the same to many elements at once.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/problem.h"

namespace linfuse {

LINFUSE_SHARED float bias_of(const Problem& problem, std::int64_t output, int expert = 0) {
  return problem.bias.data != nullptr ? problem.bias.load(expert, output) : 0.0F;
}

/// `sum_of(row)` is the base product plus the adapter's part, for one row of W.
template <class SumOf>
LINFUSE_SHARED float output_element(const Problem& problem, std::int64_t token, std::int64_t column,
                                    const SumOf& sum_of, int expert = 0) {
  const std::int64_t row = problem.row_of(column, 0);
  float value = sum_of(row) + bias_of(problem, row, expert);
  if (problem.gated()) {
    const std::int64_t up = problem.row_of(column, 1);
    value = apply_gate(problem.activation, problem.swiglu, value,
                       sum_of(up) + bias_of(problem, up, expert));
  } else {
    value = activate(problem.activation, value);
  }
  return problem.residual.data != nullptr ? value + problem.residual.load(token, column) : value;
}

}  // namespace linfuse
