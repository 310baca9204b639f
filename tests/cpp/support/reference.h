// The layer in fp64, and how far from it a correct kernel can be.
#pragma once

#include <string>

#include "support/layer_data.h"

namespace linfuse::test {

/// Each output must lie from `low` to `high`, or be NaN where they are. They are the ends of the
/// fp32 result's error interval, rounded as the output is, so they are often equal.
struct Expected {
  Matrix low;
  Matrix high;
};

Expected reference(const Case& c, const LayerData& data);

/// Empty if every element of `actual` is as expected; otherwise, which ones are not.
std::string mismatches(const Expected& expected, const Matrix& actual);

}  // namespace linfuse::test
