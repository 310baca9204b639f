// A row-major matrix as kernels see it; its sizes are the problem's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/dtype.h"
#include "linfuse/tensor.h"

namespace linfuse {

inline bool is_aligned(const void* pointer, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

struct Rows {
  void* data = nullptr;
  std::int64_t stride = 0;  ///< in elements
  DType dtype = DType::kFloat32;

  [[nodiscard]] LINFUSE_SHARED std::int64_t stride_bytes() const { return stride * size_of(dtype); }
  [[nodiscard]] LINFUSE_SHARED std::byte* row(std::int64_t index) const {
    return static_cast<std::byte*>(data) + index * stride_bytes();
  }
  [[nodiscard]] LINFUSE_SHARED float load(std::int64_t row, std::int64_t column) const {
    return load_float(data, dtype, row * stride + column);
  }
  LINFUSE_SHARED void store(std::int64_t row, std::int64_t column, float value) const {
    store_float(data, dtype, row * stride + column, value);
  }
  /// Whether every row starts at a multiple of `bytes`.
  [[nodiscard]] bool aligned_to(int bytes) const {
    return is_aligned(data, bytes) && stride_bytes() % bytes == 0;
  }

  bool operator==(const Rows&) const = default;
};

/// The one stride that steps through the first `axes` axes in order, if there is one.
std::optional<std::int64_t> common_stride(const TensorView& tensor, int axes);

/// `tensor` must be row-major, with at least one axis.
Rows rows_of(const TensorView& tensor);

}  // namespace linfuse
