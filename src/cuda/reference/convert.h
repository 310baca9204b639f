// W8A8's inputs, for a product that has no 8-bit kernel.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/rows.h"

namespace linfuse::cuda {

/// W8A8's x: codes, in a floating-point type that holds them exactly, and a scale for each token.
/// The scales of groups go into the codes, as the weights' do.
struct QuantizedInputs {
  Rows codes;
  float* scales = nullptr;
};

void quantize_inputs(const Problem& problem, const QuantizedInputs& inputs, Stream stream);

/// Gives the products of those codes their tokens' scales.
void scale_products(const Problem& problem, const QuantizedInputs& inputs, const Rows& products,
                    Stream stream);

}  // namespace linfuse::cuda
