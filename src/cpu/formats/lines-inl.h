// Groups that take their codes a cache line at a time, as the 32-bit lanes of one AVX-512 vector.
// Each byte of the lanes gives its own vectors of weights, so no instruction goes to widening.
#if defined(LINFUSE_CPU_FORMATS_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_LINES_INL_H
#undef LINFUSE_CPU_FORMATS_LINES_INL_H
#else
#define LINFUSE_CPU_FORMATS_LINES_INL_H
#endif

#include <cstdint>

#include "core/problem.h"
#include "cpu/formats/grouped-inl.h"
#include "cpu/vectors-inl.h"
#include "formats/code_layout.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

using LineBytes = hn::Repartition<std::uint8_t, Floats>;

inline constexpr int kLaneBytes = kCacheLineBytes / kLanes;

HWY_INLINE hn::Vec<Ints> load_line(const std::uint8_t* bytes) {
  return hn::BitCast(Ints(), hn::LoadU(LineBytes(), bytes));
}

/// Whether a row and each of its groups are whole blocks of `inputs`.
inline bool has_whole_blocks(const Problem& problem, int inputs) {
  return problem.weight.depth(problem.k) % inputs == 0 && problem.weight.group_size % inputs == 0;
}

/// int8 with one scale a row, in 13 instructions a line where Int8Row takes 16.
class Int8Line {
 public:
  static constexpr int kInputs = kCacheLineBytes;
  static constexpr int kBytes = kCacheLineBytes;
  static constexpr int kMaxTokens = 5;
  static bool reads(const Problem& problem) {
    return problem.weight.is_int8_by_row() && has_whole_blocks(problem, kInputs);
  }
  static constexpr std::int64_t position_of(std::int64_t input) {
    return byte_position(input) % kLaneBytes * kLanes + byte_position(input) / kLaneBytes;
  }

  Int8Line() = default;
  HWY_INLINE Int8Line(Vec /*scale*/, Vec zero)
      : even_offset_(zero + splat(kEvenHost + code_bias(Format::kInt8))),
        odd_offset_(zero + splat(kOddHost + code_bias(Format::kInt8))) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    const auto lanes = vector < 2 ? load_line(block) : hn::ShiftRight<16>(load_line(block));
    return vector % 2 == 0 ? put_byte<0>(lanes, kEvenHost) - even_offset_
                           : put_byte<1>(lanes, kOddHost) - odd_offset_;
  }

 private:
  /// A code in byte 0 of the first float, or in byte 1 of the second, adds its value.
  static constexpr float kEvenHost = 0x1p23F;
  static constexpr float kOddHost = 0x1p15F;

  /// `host` in every lane, but for one byte from `lanes`.
  template <int kByte>
  static HWY_INLINE Vec put_byte(hn::Vec<Ints> lanes, float host) {
    const hn::Mask<LineBytes> chosen{0x1111111111111111ULL << kByte};
    return hn::BitCast(Floats(), hn::IfThenElse(chosen, hn::BitCast(LineBytes(), lanes),
                                                hn::BitCast(LineBytes(), splat(host))));
  }

  Vec even_offset_;
  Vec odd_offset_;
};

/// int4, in 20 instructions a line where Int4Group takes 24.
class Int4Line {
 public:
  static constexpr int kInputs = 2 * kCacheLineBytes;
  static constexpr int kBytes = kCacheLineBytes;
  static constexpr int kMaxTokens = 4;
  static bool reads(const Problem& problem) {
    return problem.weight.format == Format::kInt4 && has_whole_blocks(problem, kInputs);
  }
  static constexpr std::int64_t position_of(std::int64_t input) {
    constexpr int kLaneCodes = 2 * kLaneBytes;
    return nibble_position(input) % kLaneCodes * kLanes + nibble_position(input) / kLaneCodes;
  }

  Int4Line() = default;
  HWY_INLINE Int4Line(Vec scale, Vec zero) : table_(scale, zero) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    return table_.look_up(hn::ShiftRightSame(load_line(block), static_cast<int>(4 * vector)));
  }
  /// The same, with loads in place of three shifts. They reach into the next block.
  [[nodiscard]] HWY_INLINE Vec inner(const std::uint8_t* block, std::int64_t vector) const {
    auto lanes = load_line(block + vector / 2);
    // Without this GCC loads them again for the shift, and a load across two lines costs double.
    asm("" : "+v"(lanes.raw));
    return table_.look_up(vector % 2 == 0 ? lanes : hn::ShiftRight<4>(lanes));
  }

 private:
  Int4Group table_;
};

#endif

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
