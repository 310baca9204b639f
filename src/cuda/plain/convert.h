// Copies that put an operand into the form that a faster kernel needs.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "quant/dequantize.h"

namespace linfuse::cuda {

/// Fills the rest of each row of `destination` with zeros.
void copy_padded(const Rows& source, const Rows& destination, std::int64_t rows,
                 std::int64_t columns, Stream stream);

/// `dequantize` on the current device.
void launch_dequantize(const Dequantization& job, Stream stream);

}  // namespace linfuse::cuda
