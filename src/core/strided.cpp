#include "core/strided.h"

#include <algorithm>
#include <utility>

namespace linfuse {

std::int64_t batch_count(const TensorView& tensor) {
  std::int64_t count = 1;
  for (int axis = 0; axis + 2 < tensor.axes; ++axis) count *= tensor.sizes[axis];
  return count;
}

TensorView transposed(TensorView tensor) {
  std::swap(tensor.sizes[tensor.axes - 2], tensor.sizes[tensor.axes - 1]);
  std::swap(tensor.strides[tensor.axes - 2], tensor.strides[tensor.axes - 1]);
  return tensor;
}

TensorView matrix_of(const TensorView& tensor, std::int64_t batch) {
  TensorView matrix = tensor;
  matrix.data = Matrix(tensor, batch).data();
  while (matrix.axes > 2) matrix = without_axis(matrix, 0);
  return matrix;
}

TensorView column_range(TensorView tensor, std::int64_t first, std::int64_t count) {
  tensor.sizes[tensor.axes - 1] = std::min(count, tensor.sizes[tensor.axes - 1] - first);
  const std::int64_t skipped = first * tensor.strides[tensor.axes - 1] * size_of(tensor.dtype);
  if (skipped > 0) tensor.data = static_cast<std::byte*>(tensor.data) + skipped;
  return tensor;
}

TensorView with_axis(TensorView tensor, int axis) {
  for (int moved = tensor.axes++; moved > axis; --moved) {
    tensor.sizes.at(moved) = tensor.sizes[moved - 1];
    tensor.strides.at(moved) = tensor.strides[moved - 1];
  }
  tensor.sizes[axis] = 1;
  tensor.strides[axis] = 0;
  return tensor;
}

TensorView without_axis(TensorView tensor, int axis) {
  for (--tensor.axes; axis < tensor.axes; ++axis) {
    tensor.sizes[axis] = tensor.sizes[axis + 1];
    tensor.strides[axis] = tensor.strides[axis + 1];
  }
  return tensor;
}

std::optional<TensorView> broadcast_to(const TensorView& tensor, const TensorView& like) {
  if (tensor.axes > like.axes) return std::nullopt;
  TensorView result = tensor;
  while (result.axes < like.axes) result = with_axis(result, 0);
  for (int axis = 0; axis < like.axes; ++axis) {
    if (result.sizes[axis] == 1) {
      result.sizes[axis] = like.sizes[axis];
      result.strides[axis] = 0;
    } else if (result.sizes[axis] != like.sizes[axis]) {
      return std::nullopt;
    }
  }
  return result;
}

int merge_axes(std::span<TensorView* const> tensors, int axes) {
  const TensorView& first = *tensors.front();
  for (int axis = axes - 1; axis >= 0; --axis) {
    const std::int64_t size = first.sizes[axis];
    const auto continues_next = [&](const TensorView* tensor) {
      return tensor->strides[axis] == tensor->strides[axis + 1] * tensor->sizes[axis + 1];
    };
    if (size != 1 && (axis + 1 == axes || !std::ranges::all_of(tensors, continues_next))) continue;
    for (TensorView* tensor : tensors) {
      if (size != 1) tensor->sizes[axis + 1] *= size;
      *tensor = without_axis(*tensor, axis);
    }
    --axes;
  }
  return axes;
}

}  // namespace linfuse
