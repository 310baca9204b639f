// The memory that a matrix covers.
#pragma once

#include <cstdint>

#include "core/rows.h"

namespace linfuse {

/// Runs of `width` bytes, `stride` bytes apart.
struct Footprint {
  std::intptr_t begin = 0;
  std::int64_t rows = 0;
  std::int64_t stride = 0;
  std::int64_t width = 0;

  Footprint(const Rows& matrix, std::int64_t rows, std::int64_t columns)
      : begin(reinterpret_cast<std::intptr_t>(matrix.data)),
        rows(matrix.data != nullptr && columns > 0 ? rows : 0),
        stride(matrix.stride_bytes()),
        width(columns * size_of(matrix.dtype)) {}

  /// Everything from a tensor's first element to its last.
  static Footprint span_of(const TensorView& tensor) {
    std::int64_t last = 0;
    for (int axis = 0; axis < tensor.axes; ++axis) {
      last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
    }
    return {{tensor.data, 0, tensor.dtype}, 1, tensor.elements() > 0 ? last + 1 : 0};
  }

  [[nodiscard]] std::intptr_t end() const { return begin + (rows - 1) * stride + width; }
  bool operator==(const Footprint&) const = default;
};

inline bool overlap(const Footprint& a, const Footprint& b) {
  if (a.rows == 0 || b.rows == 0 || a.end() <= b.begin || b.end() <= a.begin) return false;
  if (a.stride != b.stride || a.stride == 0) return true;
  // Two ranges of columns of one matrix interleave without touching.
  const std::int64_t shift = ((b.begin - a.begin) % a.stride + a.stride) % a.stride;
  return shift < a.width || shift + b.width > a.stride;
}

}  // namespace linfuse
