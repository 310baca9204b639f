// Tensors of any strides and any dtype, seen as a batch of matrices.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/dtype.h"
#include "core/fp8.h"
#include "linfuse/tensor.h"

namespace linfuse {

/// The last two axes of a tensor, at one place on the others. Null data stands for no tensor.
class Matrix {
 public:
  Matrix() = default;
  /// `batch` counts through the leading axes in row-major order.
  LINFUSE_SHARED Matrix(const TensorView& tensor, std::int64_t batch)
      : data_(static_cast<std::byte*>(tensor.data)), dtype_(tensor.dtype) {
    if (data_ == nullptr) return;
    row_stride_ = tensor.strides[tensor.axes - 2];
    column_stride_ = tensor.strides[tensor.axes - 1];
    for (int axis = tensor.axes - 3; batch > 0; --axis) {
      data_ += batch % tensor.sizes[axis] * tensor.strides[axis] * size_of(dtype_);
      batch /= tensor.sizes[axis];
    }
  }

  [[nodiscard]] LINFUSE_SHARED bool present() const { return data_ != nullptr; }
  [[nodiscard]] LINFUSE_SHARED DType dtype() const { return dtype_; }
  [[nodiscard]] LINFUSE_SHARED std::byte* data() const { return data_; }
  [[nodiscard]] LINFUSE_SHARED Matrix moved_by(std::int64_t elements) const {
    Matrix moved = *this;
    moved.data_ += elements * size_of(dtype_);
    return moved;
  }

  template <class T>
  [[nodiscard]] LINFUSE_SHARED T& at(std::int64_t row, std::int64_t column) const {
    return reinterpret_cast<T*>(data_)[offset(row, column)];
  }

  /// Only for the integer types.
  [[nodiscard]] LINFUSE_SHARED std::int64_t integer(std::int64_t row, std::int64_t column) const {
    if (dtype_ == DType::kInt8) return at<std::int8_t>(row, column);
    return dtype_ == DType::kInt32 ? at<std::int32_t>(row, column) : at<std::int64_t>(row, column);
  }

  [[nodiscard]] LINFUSE_SHARED float real(std::int64_t row, std::int64_t column) const {
    if (is_floating(dtype_)) return load_float(data_, dtype_, offset(row, column));
    if (is_fp8(dtype_)) return fp8_to_float(at<std::uint8_t>(row, column), dtype_);
    return static_cast<float>(integer(row, column));
  }

  /// Only for the integer types. It keeps the low bits.
  LINFUSE_SHARED void store(std::int64_t row, std::int64_t column, std::int64_t value) const {
    if (dtype_ == DType::kInt8) {
      at<std::int8_t>(row, column) = static_cast<std::int8_t>(value);
    } else if (dtype_ == DType::kInt32) {
      at<std::int32_t>(row, column) = static_cast<std::int32_t>(value);
    } else {
      at<std::int64_t>(row, column) = value;
    }
  }

  /// An integer type drops the fraction, and makes 0 of what no int64 holds.
  LINFUSE_SHARED void store(std::int64_t row, std::int64_t column, float value) const {
    if (is_floating(dtype_)) {
      store_float(data_, dtype_, offset(row, column), value);
    } else if (is_fp8(dtype_)) {
      at<std::uint8_t>(row, column) = float_to_fp8(value, dtype_);
    } else {
      store(row, column, fabsf(value) < 0x1p63F ? static_cast<std::int64_t>(value) : 0);
    }
  }

 private:
  [[nodiscard]] LINFUSE_SHARED std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return row * row_stride_ + column * column_stride_;
  }

  std::byte* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  std::int64_t row_stride_ = 0;
  std::int64_t column_stride_ = 0;
};

/// These five need at least two axes.
LINFUSE_SHARED std::int64_t row_count(const TensorView& t) { return t.sizes[t.axes - 2]; }
LINFUSE_SHARED std::int64_t column_count(const TensorView& t) { return t.sizes[t.axes - 1]; }
std::int64_t batch_count(const TensorView& tensor);
TensorView transposed(TensorView tensor);
/// One matrix of the batch, with two axes.
TensorView matrix_of(const TensorView& tensor, std::int64_t batch);

/// At most `count` places of the last axis.
TensorView column_range(TensorView tensor, std::int64_t first, std::int64_t count);

/// `tensor` with a new axis of one element in place `axis`.
TensorView with_axis(TensorView tensor, int axis);
TensorView without_axis(TensorView tensor, int axis);

/// `tensor` in the shape of `like` by NumPy's rules, if they allow it.
std::optional<TensorView> broadcast_to(const TensorView& tensor, const TensorView& like);

/// Among their first `axes` axes, whose sizes all `tensors` share, drops those of one element and
/// joins neighbours that one stride steps through in every tensor. Returns how many are left.
int merge_axes(std::span<TensorView* const> tensors, int axes);

}  // namespace linfuse
