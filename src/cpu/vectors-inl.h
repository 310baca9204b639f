// Vectors of fp32, and their way to and from arrays of any floating-point type.
//
// Like every -inl.h file, this is compiled once per Highway target, which its guard allows.
#if defined(LINFUSE_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_VECTORS_INL_H
#undef LINFUSE_CPU_VECTORS_INL_H
#else
#define LINFUSE_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"
#include "cpu/tile.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kMaxLanes>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;

inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(Floats()));

inline constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && kLanes == 16);

/// Highway's emulation of fp16 loses infinities and NaNs, and truncates.
inline constexpr bool kHasHalfInstructions = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

inline constexpr int kCacheLineBytes = 64;

/// About what a stream consumes during one trip to memory; 512 to 2048 measured alike.
inline constexpr int kStreamAheadBytes = 1024;

/// A prefetch never faults, so it may point past the end of an array.
HWY_INLINE void prefetch_to_l1(const void* address, std::ptrdiff_t bytes_ahead) {
  __builtin_prefetch(static_cast<const std::byte*>(address) + bytes_ahead, 0, 3);
}

HWY_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

template <class Element>
inline constexpr DType kDTypeOf = std::is_same_v<Element, float>     ? DType::kFloat32
                                  : std::is_same_v<Element, Float16> ? DType::kFloat16
                                                                     : DType::kBFloat16;

/// Calls `visit.operator()<Element>()` with the element type of `dtype`.
template <class Visit>
HWY_INLINE void with_element(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kFloat16: visit.template operator()<Float16>(); break;
    case DType::kBFloat16: visit.template operator()<BFloat16>(); break;
    default: visit.template operator()<float>();
  }
}

HWY_INLINE Vec zeros() { return hn::Zero(Floats()); }

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }

HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }

HWY_INLINE Vec load(const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, Floats>(), &from->bits);
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
}

HWY_INLINE Vec load(const Float16* from) {
  const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
  const Vec value =
      hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), halves));
  if constexpr (kHasHalfInstructions) return value;
  const auto special = hn::Ge(hn::Abs(value), splat(0x1p16F));
  return hn::Or(value, hn::IfThenElseZero(special, splat(INFINITY)));
}

HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, Floats(), to); }

HWY_INLINE void store(Vec value, BFloat16* to) {
  const hn::Rebind<std::uint16_t, Floats> halves;
  const auto bits = hn::BitCast(Words(), hn::IfThenElse(hn::IsNaN(value), splat(NAN), value));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto nearest_even = hn::ShiftRight<16>(bits + odd + hn::Set(Words(), 0x7FFF));
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(Ints(), nearest_even)), halves, &to->bits);
}

HWY_INLINE void store(Vec value, Float16* to) {
  if constexpr (kHasHalfInstructions) {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<hwy::float16_t*>(to));
  } else {
    std::array<float, kLanes> lanes;
    store(value, lanes.data());
    for (int lane = 0; lane < kLanes; ++lane) to[lane].bits = float_to_float16(lanes[lane]);
  }
}

/// Reads only `count` elements, at most a vector's; the other lanes are 0.
template <class Element>
HWY_INLINE Vec load_first(const Element* from, std::int64_t count) {
  if (count >= kLanes) return load(from);
  std::array<Element, kLanes> padded{};
  std::memcpy(padded.data(), from, count * sizeof(Element));
  return load(padded.data());
}

/// Writes only `count` elements, at most a vector's.
template <class Element>
HWY_INLINE void store_first(Vec value, Element* to, std::int64_t count) {
  if (count >= kLanes) return store(value, to);
  std::array<Element, kLanes> padded;
  store(value, padded.data());
  std::memcpy(to, padded.data(), count * sizeof(Element));
}

/// Converts `columns` of a row to fp32, and fills the last vector up with zeros.
HWY_INLINE void widen(const Rows& matrix, std::int64_t row, Range columns, float* to) {
  with_element(matrix.dtype, [&]<class Element>() HWY_ATTR {
    const Element* from = reinterpret_cast<const Element*>(matrix.row(row)) + columns.begin;
    const std::int64_t count = columns.size();
    for (std::int64_t i = 0; i < count; i += kLanes) store(load_first(from + i, count - i), to + i);
  });
}

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
