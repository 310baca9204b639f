// Writing a packed weight out as a plain matrix.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace linfuse {

struct Dequantization {
  Device device;
  WeightData weight;
  DType dense_dtype;
  std::int64_t n;
  std::int64_t k;
  Rows out;
};

}  // namespace linfuse
