// A guarded matrix of -1, 0 and 1, whose products compare with ==.
#pragma once

#include <numeric>

#include "support/guarded.h"
#include "support/random.h"

namespace linfuse::test {

struct IntegerMatrix {
  IntegerMatrix(Backend& backend, DType dtype, std::int64_t rows, std::int64_t columns,
                Layout layout = {})
      : values(rows, columns), memory(backend, dtype, rows, columns, layout) {
    Random random(rows * 1000 + columns);
    for (float& value : values.values) value = static_cast<float>(random.between(-1, 1));
    memory.write(values);
  }

  /// Its rows as `count` matrices.
  [[nodiscard]] TensorView batches(std::int64_t count) const {
    const TensorView all = memory.matrix();
    const std::int64_t rows = values.rows / count;
    return {all.data,
            all.dtype,
            all.device,
            {count, rows, values.columns},
            {rows * all.strides[0], all.strides[0], 1}};
  }

  /// Whether the memory holds `expected`, and nothing around it was written.
  [[nodiscard]] bool now_holds(const Matrix& expected) const {
    const GuardedMatrix::Image image = memory.download();
    return memory.values(image).values == expected.values && memory.guards_intact(image);
  }

  Matrix values;  ///< as first written
  GuardedMatrix memory;
};

inline float dot(const float* a, const float* b, std::int64_t count) {
  return std::inner_product(a, a + count, b, 0.0F);
}

}  // namespace linfuse::test
