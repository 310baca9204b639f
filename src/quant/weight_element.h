// Reading a packed weight one element at a time, for the paths where speed does not matter.
#pragma once

#include <cstdint>

#include "core/int8_layout.h"
#include "core/problem.h"

namespace linfuse {

/// One row of W. `dtype` is that of a dense weight's elements.
class WeightRow {
 public:
  LINFUSE_SHARED WeightRow(const WeightData& weight, DType dtype, std::int64_t row)
      : data_(weight.row(row)),
        format_(weight.format),
        dtype_(dtype),
        zero_(weight.zero(row)),
        scale_(weight.scales.data != nullptr ? weight.scales.load(0, row) : 1.0F) {}

  /// Exact in fp32, fp16 and bf16 alike, if the weight is quantised.
  [[nodiscard]] LINFUSE_SHARED float unscaled(std::int64_t k) const {
    if (format_ == Format::kDense) return load_float(data_, dtype_, k);
    return static_cast<float>(static_cast<int>(data_[int8_position(k)]) - kInt8Bias) - zero_;
  }
  [[nodiscard]] LINFUSE_SHARED float scale() const { return scale_; }

 private:
  const std::byte* data_;
  Format format_;
  DType dtype_;
  float zero_;
  float scale_;
};

}  // namespace linfuse
