// Descriptions of row-major matrices for the copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/rows.h"

namespace linfuse::cuda::prefill {

struct Extent {
  std::int64_t rows;
  std::int64_t columns;
};

/// Whether the copy engine can address rows of this many elements.
bool can_map(const Rows& rows, std::int64_t columns);

/// `rows` has elements of one or two bytes. A box's rows are 32, 64 or 128 bytes, and are swizzled.
CUtensorMap map_of(const Rows& rows, Extent matrix, Extent box);

}  // namespace linfuse::cuda::prefill
