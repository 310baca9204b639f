// Rows of codes in the layouts of formats/code_layout.h, scaled as they are read. A row with one
// scale is one long group.
#if defined(LINFUSE_CPU_FORMATS_GROUPED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_GROUPED_INL_H
#undef LINFUSE_CPU_FORMATS_GROUPED_INL_H
#else
#define LINFUSE_CPU_FORMATS_GROUPED_INL_H
#endif

#include <array>
#include <concepts>
#include <cstdint>
#include <cstring>

#include "core/problem.h"
#include "cpu/vectors-inl.h"
#include "formats/code_layout.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

HWY_INLINE auto load_bytes(const std::uint8_t* bytes) {
  return hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), bytes));
}

/// (stored - bias - zero) * scale. One multiply-add would not give 0 for a code at its zero point.
class Affine {
 public:
  Affine() = default;
  HWY_INLINE Affine(Vec scale, Vec zero, int bias)
      : scale_(scale), offset_(zero + splat(static_cast<float>(bias))) {}

  HWY_INLINE Vec operator()(hn::Vec<Ints> stored) const {
    return (hn::ConvertTo(Floats(), stored) - offset_) * scale_;
  }

 private:
  Vec scale_;
  Vec offset_;
};

// Each kind of group gives one of the vectors of a block of kInputs codes, which take kBytes.
// kMaxTokens is the most that it pays to multiply at once, as measured with 32 registers.

class Int8Group {
 public:
  static constexpr Format kFormat = Format::kInt8;
  static constexpr int kInputs = kBlockInputs;
  static constexpr int kBytes = kInputs;
  static constexpr int kMaxTokens = 4;
  static bool reads(const Problem& problem) { return problem.weight.format == kFormat; }
  static constexpr std::int64_t position_of(std::int64_t input) { return byte_position(input); }

  Int8Group() = default;
  HWY_INLINE Int8Group(Vec scale, Vec zero) : value_of_(scale, zero, code_bias(kFormat)) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    return value_of_(load_bytes(block + vector * kLanes));
  }

 private:
  Affine value_of_;
};

/// A vector of bytes gives two: its low halves, then its high ones.
class Int4Group {
 public:
  static constexpr Format kFormat = Format::kInt4;
  static constexpr int kInputs = kBlockInputs;
  static constexpr int kBytes = kInputs / 2;
  static constexpr int kMaxTokens = 5;
  static bool reads(const Problem& problem) { return problem.weight.format == kFormat; }
  static constexpr std::int64_t position_of(std::int64_t input) {
    const std::int64_t byte = nibble_position(input) / 2;
    return (byte / kLanes * 2 + nibble_position(input) % 2) * kLanes + byte % kLanes;
  }

  Int4Group() = default;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // One register holds all 16 values, and the permutation ignores an index's higher bits.
  HWY_INLINE Int4Group(Vec scale, Vec zero)
      : values_((hn::Iota(Floats(), -code_bias(kFormat)) - zero) * scale) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    const auto bytes = load_bytes(block);
    return look_up(vector == 0 ? bytes : hn::ShiftRight<4>(bytes));
  }
  [[nodiscard]] HWY_INLINE Vec look_up(hn::Vec<Ints> stored) const {
    return hn::TableLookupLanes(values_, hn::Indices512<float>{stored.raw});
  }

 private:
  Vec values_;
#else
  HWY_INLINE Int4Group(Vec scale, Vec zero) : value_of_(scale, zero, code_bias(kFormat)) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    const auto bytes = load_bytes(block + vector / 2 * kLanes);
    return value_of_(vector % 2 == 0 ? hn::And(bytes, hn::Set(Ints(), 15))
                                     : hn::ShiftRight<4>(bytes));
  }

 private:
  Affine value_of_;
#endif
};

/// An e4m3's bits, moved into an fp16's, read as 1/256 of it. Packing has refused the NaNs.
HWY_INLINE Vec load_e4m3_over_256(const std::uint8_t* bytes) {
  const hn::Rebind<std::int16_t, Floats> shorts;
  const auto* codes = reinterpret_cast<const std::int8_t*>(bytes);
  const auto bits = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<std::int8_t, Floats>(), codes));
  // The sign was extended into the exponent's top bit too.
  const auto half = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(bits));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), half));
}

class Fp8Group {
 public:
  static constexpr Format kFormat = Format::kFp8;
  static constexpr int kInputs = kBlockInputs;
  static constexpr int kBytes = kInputs;
  static constexpr int kMaxTokens = 6;
  static bool reads(const Problem& problem) { return problem.weight.format == kFormat; }
  static constexpr std::int64_t position_of(std::int64_t input) { return byte_position(input); }

  Fp8Group() = default;
  HWY_INLINE Fp8Group(Vec scale, Vec /*zero*/) : scale_(scale * splat(256.0F)) {}

  [[nodiscard]] HWY_INLINE Vec at(const std::uint8_t* block, std::int64_t vector) const {
    return load_e4m3_over_256(block + vector * kLanes) * scale_;
  }

 private:
  Vec scale_;
};

/// A kind of group may say that its scales are bytes, and that each of its blocks has two.
template <class Group>
inline constexpr ScaleType kScalesOf = [] {
  if constexpr (requires { Group::kScales; }) return Group::kScales;
  return ScaleType::kFloat;
}();

template <class Group>
inline constexpr int kScalesPerGroup = [] {
  if constexpr (requires { Group::kScalesPerBlock; }) return Group::kScalesPerBlock;
  return 1;
}();

template <ScaleType kType>
HWY_INLINE Vec load_scales(const std::uint8_t* bytes) {
  if constexpr (kType == ScaleType::kE4M3) return load_e4m3_over_256(bytes) * splat(256.0F);
  const auto least = hn::BitCast(Ints(), splat(0x1p-127F));
  return hn::BitCast(Floats(), hn::Max(hn::ShiftLeft<23>(load_bytes(bytes)), least));
}

/// The scales and zero points of some groups of a row. Converting them one at a time, as they are
/// needed, took 1.7 times as long on int4 in groups of 32.
struct WidenedGroups {
  static constexpr std::int64_t kGroups = 32;

  template <class Group>
  [[nodiscard]] HWY_INLINE Group at(std::int64_t index) const {
    if constexpr (std::constructible_from<Group, const float*>) {
      return Group(scales + index * kScalesPerGroup<Group>);
    } else {
      return {splat(scales[index]), splat(zero_points[index])};
    }
  }

  HWY_ALIGN float scales[2 * kGroups];
  HWY_ALIGN float zero_points[kGroups];
};

template <class GroupOfCodes>
class GroupedRow {
 public:
  using Group = GroupOfCodes;
  static constexpr int kInputsPerBlock = Group::kInputs;
  static constexpr int kInputsPerLine = kCacheLineBytes / Group::kBytes * Group::kInputs;

  static bool reads(const Problem& problem) { return Group::reads(problem); }
  static constexpr std::int64_t positions(std::int64_t k) { return round_up(k, Group::kInputs); }
  static constexpr std::int64_t position_of(std::int64_t input) {
    return Group::position_of(input);
  }

  GroupedRow() = default;
  GroupedRow(const WeightData& weight, std::int64_t row)
      : weight_(&weight),
        codes_(reinterpret_cast<const std::uint8_t*>(weight.row(row))),
        row_(row) {}

  [[nodiscard]] std::int64_t group_size() const {
    return weight_->grouped() ? weight_->group_size * kScalesPerGroup<Group>
                              : std::int64_t{1} << 62;
  }
  /// `groups` are at most WidenedGroups::kGroups.
  HWY_INLINE void read_groups(Range groups, WidenedGroups& table) const {
    if constexpr (kScalesOf<Group> != ScaleType::kFloat) return read_bytes(groups, table.scales);
    if (!weight_->grouped()) {
      table.scales[0] = 1.0F;
      table.zero_points[0] = weight_->zero(row_);
      return;
    }
    read_table(weight_->scales, groups, table.scales);
    if (weight_->zeros.data != nullptr)
      return read_table(weight_->zeros, groups, table.zero_points);
    for (std::int64_t i = 0; i < WidenedGroups::kGroups; i += kLanes)
      store(zeros(), table.zero_points + i);
  }
  /// Of the block that starts at `position`.
  [[nodiscard]] const std::uint8_t* block(std::int64_t position) const {
    return codes_ + static_cast<std::uint64_t>(position) / (Group::kInputs / Group::kBytes);
  }
  [[nodiscard]] const void* address(std::int64_t position) const { return block(position); }
  [[nodiscard]] float scale() const {
    return weight_->grouped() ? weight_->with_global_scale(row_, 1.0F)
                              : weight_->scales.load(0, row_);
  }

 private:
  /// Also fetches the next row's, which would otherwise hold up the start of that row.
  HWY_INLINE void read_table(const Rows& table, Range groups, float* to) const {
    const std::byte* first = table.row(row_) + groups.begin * size_of(table.dtype);
    prefetch_to_l1(first, table.stride_bytes());
    prefetch_to_l1(first, table.stride_bytes() + groups.size() * size_of(table.dtype) - 1);
    widen(table, row_, groups, to);
  }

  HWY_INLINE void read_bytes(Range groups, float* to) const {
    const Rows& table = weight_->scales;
    const std::int64_t first = groups.begin * kScalesPerGroup<Group>;
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(table.row(row_)) + first;
    prefetch_to_l1(bytes, table.stride);
    for (std::int64_t i = 0; i < groups.size() * kScalesPerGroup<Group>; i += kLanes) {
      std::array<std::uint8_t, kLanes> last{};
      const std::int64_t left = table.stride - first - i;
      if (left < kLanes) std::memcpy(last.data(), bytes + i, left);
      store(load_scales<kScalesOf<Group>>(left < kLanes ? last.data() : bytes + i), to + i);
    }
  }

  const WeightData* weight_ = nullptr;
  const std::uint8_t* codes_ = nullptr;
  std::int64_t row_ = 0;
};

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
