// A product one element at a time, for any dtypes and strides, on either device.
#pragma once

#include <cstdint>

#include "core/strided.h"

namespace linfuse {

/// out = a · bᵀ · scale_a · scale_b + bias, laid out as in a MatmulProblem. int8 takes no more than
/// the product.
struct PlainProduct {
  TensorView a;
  TensorView b;
  TensorView out;
  TensorView bias;
  TensorView scale_a;
  TensorView scale_b;

  /// `line` counts the rows of the whole batch.
  LINFUSE_SHARED void compute(std::int64_t line, std::int64_t column) const {
    const std::int64_t batch = line / row_count(out);
    const std::int64_t row = line % row_count(out);
    const Matrix left(a, batch);
    const Matrix right(b, batch);
    if (a.dtype == DType::kInt8) {
      std::int64_t sum = 0;
      for (std::int64_t k = 0; k < column_count(a); ++k) {
        sum += left.integer(row, k) * right.integer(column, k);
      }
      Matrix(out, batch).store(row, column, sum);
      return;
    }
    float sum = 0;
    for (std::int64_t k = 0; k < column_count(a); ++k) {
      sum += left.real(row, k) * right.real(column, k);
    }
    if (scale_a.data != nullptr) sum *= Matrix(scale_a, batch).real(row, column);
    if (scale_b.data != nullptr) sum *= Matrix(scale_b, batch).real(row, column);
    if (bias.data != nullptr) sum += Matrix(bias, batch).real(row, column);
    Matrix(out, batch).store(row, column, sum);
  }
};

}  // namespace linfuse
