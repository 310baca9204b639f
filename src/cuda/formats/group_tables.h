// The scales and zero points of a weight's groups, as mainloops bring them into shared memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "core/problem.h"

namespace linfuse::cuda {

/// Mainloops look up the scales of groups this long or longer only once in so many inputs.
inline constexpr int kLongGroup = 128;

/// A table, of which shared memory holds a window of each row. A byte's place in the window is its
/// place in the row, counted round.
struct GroupWindow {
  const std::byte* table = nullptr;  ///< null if there is none
  int row_bytes = 0;
  int bytes = 0;  ///< a power of two, or 0 without a table
  int place_shift = 0;
  unsigned element_mask = 0;

  GroupWindow() = default;
  GroupWindow(const Rows& rows, int group_size, int inputs, int least_bytes) {
    if (rows.data == nullptr) return;
    const int element = size_of(rows.dtype);
    table = rows.row(0);
    row_bytes = static_cast<int>(rows.stride_bytes());
    bytes = std::max(inputs / group_size * element, least_bytes);
    place_shift = std::countr_zero(static_cast<unsigned>(group_size / element));
    element_mask = bytes - element;
  }

  /// In a row of the table, the first of the 16 bytes that hold the value for input `place`.
  [[nodiscard]] LINFUSE_SHARED int piece_of(unsigned place) const {
    return static_cast<int>(place >> place_shift & ~15U);
  }
  /// Of that value, in a row of the window.
  [[nodiscard]] LINFUSE_SHARED unsigned byte_of(unsigned place) const {
    return place >> place_shift & element_mask;
  }
};

struct GroupTables {
  GroupWindow scales;
  GroupWindow zeros;
  DType scale_dtype = DType::kFloat32;

  GroupTables() = default;
  /// With windows that span `inputs`, and are no shorter than `least_bytes`.
  GroupTables(const WeightData& weight, int inputs, int least_bytes) {
    if (!weight.grouped()) return;
    scales = {weight.scales, weight.group_size, inputs, least_bytes};
    zeros = {weight.zeros, weight.group_size, inputs, least_bytes};
    scale_dtype = weight.scales.dtype;
  }

  [[nodiscard]] LINFUSE_SHARED int row_bytes() const { return scales.bytes + zeros.bytes; }
};

}  // namespace linfuse::cuda
