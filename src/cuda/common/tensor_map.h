// Descriptions of row-major matrices for TMA.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/rows.h"

namespace linfuse::cuda {

struct Extent {
  std::int64_t rows;
  std::int64_t columns;
};

/// Whether TMA can address rows of this many elements.
bool can_map(const Rows& rows, std::int64_t columns);

/// `rows` has elements of one or two bytes. A box's rows are 32, 64 or 128 bytes, and are swizzled.
CUtensorMap map_of(const Rows& rows, Extent matrix, Extent box);

}  // namespace linfuse::cuda
