// Choosing the codes of one row, or of one group of a row.
#pragma once

#include <span>

#include "linfuse/weight.h"

namespace linfuse {

/// The values are (codes - zero) * scale.
struct Grid {
  float scale = 1.0F;
  float zero = 0.0F;
};

/// The finest grid that covers the finite `values`, holds 0 exactly, and has a scale of `dtype`.
Grid fit_grid(std::span<const float> values, Format format, bool zero_point, DType dtype);

/// Replaces each value by its nearest code.
void round_to_codes(std::span<float> values, Format format, Grid grid);

}  // namespace linfuse
