// Groups of 4-bit floats, whose codes pick from a table of 16 values.
#if defined(LINFUSE_CPU_FORMATS_CODEBOOK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_CODEBOOK_INL_H
#undef LINFUSE_CPU_FORMATS_CODEBOOK_INL_H
#else
#define LINFUSE_CPU_FORMATS_CODEBOOK_INL_H
#endif

#include <array>
#include <cstdint>

#include "cpu/formats/grouped-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

struct alignas(kCacheLineBytes) Codebook {
  constexpr explicit Codebook(float (*value_of)(int)) {
    for (int bits = 0; bits < 16; ++bits) values[bits] = value_of(bits);
  }

  std::array<float, 16> values{};
};

inline constexpr Codebook kE2M1Values(e2m1_value);
inline constexpr Codebook kNf4Values(nf4_value);

/// The values of the low four bits of each lane.
template <Format kFormat>
HWY_INLINE Vec look_up(hn::Vec<Ints> stored) {
  constexpr bool kIsE2M1 = info_of(kFormat).encoding == Encoding::kE2M1;
  const float* values = (kIsE2M1 ? kE2M1Values : kNf4Values).values.data();
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::TableLookupLanes(load(values), hn::Indices512<float>{stored.raw});
#elif HWY_TARGET == HWY_AVX2
  const hn::Indices256<float> low_bits{stored.raw};
  const auto is_upper = hn::MaskFromVec(hn::BitCast(Floats(), hn::ShiftLeft<28>(stored)));
  return hn::IfThenElse(is_upper, hn::TableLookupLanes(load(values + kLanes), low_bits),
                        hn::TableLookupLanes(load(values), low_bits));
#else
  return hn::GatherIndex(Floats(), values, hn::And(stored, hn::Set(Ints(), 15)));
#endif
}

/// Its vectors are those of an Int4Group. NVFP4's block is two groups, in its even and odd bytes.
template <Format kFormat>
class CodebookGroup {
 public:
  static constexpr int kInputs = kBlockInputs;
  static constexpr int kBytes = kInputs / 2;
  static constexpr int kMaxTokens = 4;
  static constexpr ScaleType kScales = info_of(kFormat).scales;
  static constexpr int kScalesPerBlock = info_of(kFormat).group_size < kInputs ? 2 : 1;
  static bool reads(const Problem& problem) { return problem.weight.format == kFormat; }
  static constexpr std::int64_t position_of(std::int64_t input) {
    return Int4Group::position_of(input);
  }

  CodebookGroup() = default;
  HWY_INLINE explicit CodebookGroup(const float* scales) {
    if constexpr (kScalesPerBlock == 1) {
      scales_[0] = splat(scales[0]);
    } else if constexpr (kLanes == 1) {
      scales_ = {splat(scales[0]), splat(scales[1])};
    } else {
      scales_[0] = hn::OddEven(splat(scales[1]), splat(scales[0]));
    }
  }

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    const auto bytes = load_bytes(block + vector / 2 * kLanes);
    return look_up<kFormat>(vector % 2 == 0 ? bytes : hn::ShiftRight<4>(bytes)) *
           scales_[vector / 2 % scales_.size()];
  }

 private:
  std::array<Vec, kLanes == 1 ? kScalesPerBlock : 1> scales_;
};

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
