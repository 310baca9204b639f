#pragma once

#include "formats/dequantization.h"

namespace linfuse::cuda {

/// Writes the job's `n` rows of W from `first_row` on, on the current device.
void dequantize_rows(const Dequantization& job, std::int64_t first_row, Stream stream);

}  // namespace linfuse::cuda
