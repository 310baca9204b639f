// Copies that put an operand into the form that a faster kernel needs.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "quant/dequantize.h"

namespace linfuse::cuda {

/// W8A8's x: codes, in a floating-point type that holds them exactly, and a scale for each token.
struct QuantizedInputs {
  Rows codes;
  float* scales = nullptr;
};

void quantize_inputs(const Problem& problem, const QuantizedInputs& inputs, Stream stream);

/// Gives the products of those codes their tokens' scales.
void scale_products(const Problem& problem, const QuantizedInputs& inputs, const Rows& products,
                    Stream stream);

/// Fills the rest of each row of `destination` with zeros.
void copy_padded(const Rows& source, const Rows& destination, std::int64_t rows,
                 std::int64_t columns, Stream stream);

/// `dequantize` on the current device.
void launch_dequantize(const Dequantization& job, Stream stream);

}  // namespace linfuse::cuda
