// Reading a packed weight one element at a time, for the paths where speed does not matter.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "formats/code_layout.h"

namespace linfuse {

/// With any global scale in it, rounded as the format's makers round it.
LINFUSE_SHARED float group_scale(const WeightData& weight, std::int64_t row, std::int64_t group) {
  const FormatInfo info = info_of(weight.format);
  if (!info.has_byte_scales()) return weight.scales.load(row, group);
  return weight.with_global_scale(row, info.decode_scale(weight.scales.row(row)[group]));
}

/// One row of W, by the caller's inputs. `dtype` is that of a dense weight's elements.
class WeightRow {
 public:
  /// `first_place` is where its expert's inputs start among the weight's `places`.
  LINFUSE_SHARED WeightRow(const WeightData& weight, DType dtype, std::int64_t row,
                           std::int64_t first_place = 0)
      : weight_(weight),
        places_(weight.places != nullptr ? weight.places + first_place : nullptr),
        data_(weight.row(row)),
        row_(row),
        dtype_(dtype),
        zero_(weight.grouped() ? 0.0F : weight.zero(row)),
        scale_(weight.grouped() || weight.scales.data == nullptr ? 1.0F
                                                                 : weight.scales.load(0, row)) {}

  /// Lacks a scale that is the whole row's. Such codes are exact in fp32, fp16 and bf16 alike.
  [[nodiscard]] LINFUSE_SHARED float unscaled(std::int64_t k) const {
    if (weight_.format == Format::kDense) return load_float(data_, dtype_, k);
    const std::int64_t place = places_ != nullptr ? places_[k] : k;
    const float code = load_code(data_, weight_.format, place);
    if (!weight_.grouped()) return code - zero_;
    const std::int64_t group = place / weight_.group_size;
    const float zero = weight_.zeros.data != nullptr ? weight_.zeros.load(row_, group) : 0.0F;
    return (code - zero) * group_scale(weight_, row_, group);
  }
  [[nodiscard]] LINFUSE_SHARED float scale() const { return scale_; }

 private:
  const WeightData& weight_;
  const std::int32_t* places_;
  const std::byte* data_;
  std::int64_t row_;
  DType dtype_;
  float zero_;
  float scale_;
};

}  // namespace linfuse
