#include "linfuse/tensor.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"TensorView"};
/// So that the bytes of a widened and padded copy still fit 64 bits.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 52;

std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxElements) {
    kCheck.fail("the sizes overflow, expected at most 2^52 elements");
  }
  return product;
}

}  // namespace

TensorView::TensorView(const void* data, DType dtype, Device device,
                       std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides)
    : data(const_cast<void*>(data)),
      dtype(dtype),
      device(device),
      axes(static_cast<int>(sizes.size())) {
  kCheck.range("the number of axes", std::ssize(sizes), 0, kMaxAxes);
  if (!strides.empty() && strides.size() != sizes.size()) {
    kCheck.fail("there are ", strides.size(), " strides, expected ", sizes.size());
  }
  std::int64_t packed_stride = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    this->sizes[axis] = sizes[axis];
    this->strides[axis] = strides.empty() ? packed_stride : strides[axis];
    kCheck.range("a size", sizes[axis], 0, INT64_MAX);
    kCheck.range("a stride", this->strides[axis], 0, INT64_MAX);
    packed_stride = checked_product(packed_stride, std::max<std::int64_t>(sizes[axis], 1));
  }
  if (size_of(dtype) == 0) kCheck.fail("dtype is ", dtype, ", expected a DType");
  if (elements() > 0 && (data == nullptr || !is_aligned(data, size_of(dtype)))) {
    kCheck.fail("data is ", data, ", expected a pointer to ", dtype);
  }
}

TensorView::TensorView(const void* data, DType dtype, Device device,
                       std::initializer_list<std::int64_t> sizes,
                       std::initializer_list<std::int64_t> strides)
    : TensorView(data, dtype, device, std::span(sizes), std::span(strides)) {}

std::int64_t TensorView::elements() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= sizes[axis];
  return count;
}

std::optional<std::int64_t> common_stride(const TensorView& tensor, int axes) {
  std::optional<std::int64_t> stride;
  std::int64_t inner_count = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (tensor.sizes[axis] == 1) continue;
    if (!stride) stride = tensor.strides[axis];
    if (tensor.strides[axis] != *stride * inner_count) return std::nullopt;
    inner_count *= tensor.sizes[axis];
  }
  return stride.value_or(0);
}

bool is_row_major(const TensorView& tensor) {
  if (tensor.axes == 0 || tensor.elements() == 0) return true;
  const int last = tensor.axes - 1;
  return (tensor.sizes[last] == 1 || tensor.strides[last] == 1) &&
         common_stride(tensor, last).has_value();
}

bool may_overlap_itself(const TensorView& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (int axis = 0; axis < tensor.axes; ++axis) {
    if (tensor.sizes[axis] > 1) axes.emplace_back(tensor.strides[axis], tensor.sizes[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

Rows rows_of(const TensorView& tensor) {
  const int last = tensor.axes - 1;
  const std::int64_t width = tensor.sizes[last];
  const bool single_row = tensor.elements() <= width;
  return {.data = tensor.data,
          .stride = single_row ? width : common_stride(tensor, last).value_or(width),
          .dtype = tensor.dtype};
}

}  // namespace linfuse
