// Rows of int8 codes with one scale each, in the layout of formats/code_layout.h.
#if defined(LINFUSE_CPU_FORMATS_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_INT8_INL_H
#undef LINFUSE_CPU_FORMATS_INT8_INL_H
#else
#define LINFUSE_CPU_FORMATS_INT8_INL_H
#endif

#include <cstdint>

#include "core/problem.h"
#include "cpu/vectors-inl.h"
#include "formats/code_layout.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

class Int8Row {
 public:
  static constexpr int kInputsPerBlock = kBlockInputs;
  static constexpr int kInputsPerLine = kCacheLineBytes;

  static bool reads(const Problem& problem) { return problem.weight.is_int8_by_row(); }
  static constexpr std::int64_t positions(std::int64_t k) {
    return code_row_bytes(Format::kInt8, false, k);
  }
  static constexpr std::int64_t position_of(std::int64_t input) { return byte_position(input); }

  Int8Row() = default;
  Int8Row(const WeightData& weight, std::int64_t row)
      : codes_(reinterpret_cast<const std::uint8_t*>(weight.row(row))),
        scale_(weight.scales.load(0, row)),
        offset_(kUnitSpacing + code_bias(Format::kInt8) + weight.zero(row)) {}

  [[nodiscard]] HWY_INLINE Vec at(std::int64_t position) const {
    const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), codes_ + position);
    const Vec low_bits = hn::BitCast(Floats(), hn::PromoteTo(Words(), bytes));
    // Subtracting zero * sum(x) afterwards would be cheaper, but cancels.
    return hn::Or(low_bits, splat(kUnitSpacing)) - splat(offset_);
  }
  [[nodiscard]] HWY_INLINE Vec last(std::int64_t position, std::int64_t /*count*/) const {
    static_assert(kRunBytes % kLanes == 0, "a row is a whole number of vectors");
    return at(position);
  }
  [[nodiscard]] const void* address(std::int64_t position) const { return codes_ + position; }
  [[nodiscard]] float scale() const { return scale_; }

 private:
  /// A byte in the low bits of this float adds its value.
  static constexpr float kUnitSpacing = 0x1p23F;

  const std::uint8_t* codes_ = nullptr;
  float scale_ = 0.0F;
  float offset_ = 0.0F;
};

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
