// What a weight format is. formats.def has each one's values.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <type_traits>

#include "core/fp8.h"
#include "core/portable.h"
#include "formats/four_bit_floats.h"
#include "linfuse/info.h"
#include "linfuse/weight.h"

namespace linfuse {

/// A run of 4-bit codes. A group is a whole number of these, or in NVFP4 half of one.
inline constexpr int kBlockInputs = 32;

/// Rounds to nearest even without the library call that baseline x86-64 would make.
LINFUSE_SHARED float round_small(float value) {
  constexpr float kUnitSpacing = 0x1.8p23F;
  return (value + kUnitSpacing) - kUnitSpacing;
}

/// How a code's bits stand for its value. Every choice by it is a switch in FormatInfo.
enum class Encoding : std::uint8_t {
  kNone,     ///< plain values of x's type
  kInteger,  ///< the value plus `bias()`
  kE4M3,
  kE2M1,
  kNormalFloat,
};

struct FormatInfo {
  const char* name = nullptr;
  Encoding encoding = Encoding::kNone;
  int bits = 0;                   ///< of a code, or of a dense value as tensor cores take it
  float grid_steps = 0;           ///< the code that a symmetric grid gives the largest magnitude
  int row_step = kBlockInputs;    ///< a row with one scale is padded to a multiple of these codes
  bool quantizes_inputs = false;  ///< whether x may take this format too (W8A8)
  /// Groups keep bfloat16 scales only if all are smaller, as a kernel multiplies them up.
  float bfloat16_scale_limit = INFINITY;
  int group_size = 0;  ///< if it always has groups; with scales of a byte, the only size
  ScaleType scales = ScaleType::kFloat;

  /// It lets a stored integer become a float's low bits.
  [[nodiscard]] LINFUSE_SHARED constexpr int bias() const { return 1 << (bits - 1); }
  [[nodiscard]] constexpr bool has_zero_points() const { return encoding == Encoding::kInteger; }
  [[nodiscard]] LINFUSE_SHARED constexpr bool has_byte_scales() const {
    return scales != ScaleType::kFloat;
  }
  /// e4m3 alone has too little range.
  [[nodiscard]] LINFUSE_SHARED constexpr bool has_global_scales() const {
    return scales == ScaleType::kE4M3;
  }
  /// Whether the caller's codes are indices of a table of 16 values.
  [[nodiscard]] LINFUSE_SHARED constexpr bool has_codebook() const {
    return encoding == Encoding::kE2M1 || encoding == Encoding::kNormalFloat;
  }

  struct Range {
    float lowest;
    float highest;
  };

  [[nodiscard]] LINFUSE_SHARED constexpr Range codes() const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: return {static_cast<float>(-bias()), static_cast<float>(bias() - 1)};
      case Encoding::kE4M3: return {-kLargestE4M3, kLargestE4M3};
      case Encoding::kE2M1: return {-kLargestE2M1, kLargestE2M1};
      case Encoding::kNormalFloat: return {-1, 1};
    }
    return {-INFINITY, INFINITY};
  }

  /// How the caller holds a quantised format's codes, one to a byte.
  [[nodiscard]] constexpr DType code_dtype() const {
    switch (encoding) {
      case Encoding::kNone:
      case Encoding::kE2M1:
      case Encoding::kNormalFloat:
      case Encoding::kInteger: break;
      case Encoding::kE4M3: return DType::kFloat8E4M3;
    }
    return DType::kInt8;
  }

  /// The code with the bits `stored`, as `code_dtype` holds it.
  [[nodiscard]] LINFUSE_SHARED constexpr std::byte callers_code(int stored) const {
    switch (encoding) {
      case Encoding::kNone:
      case Encoding::kE2M1:
      case Encoding::kNormalFloat:
      case Encoding::kE4M3: break;
      case Encoding::kInteger: stored -= bias();
    }
    return static_cast<std::byte>(stored);
  }

  [[nodiscard]] LINFUSE_SHARED float decode(int stored) const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: return static_cast<float>(stored - bias());
      case Encoding::kE4M3: return fp8_to_float(stored, DType::kFloat8E4M3);
      case Encoding::kE2M1: return e2m1_value(stored);
      case Encoding::kNormalFloat: return nf4_value(stored);
    }
    return NAN;
  }

  /// `code` must be one of the format's.
  [[nodiscard]] LINFUSE_SHARED std::byte encode(float code) const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: return static_cast<std::byte>(static_cast<int>(code) + bias());
      case Encoding::kE4M3: return std::byte{float_to_fp8(code, DType::kFloat8E4M3)};
      case Encoding::kE2M1: return static_cast<std::byte>(e2m1_bits(code));
      case Encoding::kNormalFloat: return static_cast<std::byte>(nf4_bits(code));
    }
    return {};
  }

  /// The code nearest to `steps` + `zero`, which is a whole number. A NaN stays one.
  [[nodiscard]] LINFUSE_SHARED float nearest_code(float steps, float zero) const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: {
        const auto [lowest, highest] = codes();
        const float code = round_small(steps) + zero;
        return code < lowest ? lowest : code > highest ? highest : code;
      }
      case Encoding::kE4M3: return round_to_fp8(steps, DType::kFloat8E4M3);
      case Encoding::kE2M1:
      case Encoding::kNormalFloat:
        return std::isnan(steps) ? steps : decode(static_cast<int>(encode(steps)));
    }
    return steps;
  }

  /// These two are for scales of a byte.
  [[nodiscard]] LINFUSE_SHARED float decode_scale(std::byte stored) const {
    const auto bits = static_cast<std::uint8_t>(stored);
    if (scales == ScaleType::kE4M3) return fp8_to_float(bits, DType::kFloat8E4M3);
    return bits == 0 ? 0x1p-127F : float_of(std::uint32_t{bits} << 23U);
  }
  [[nodiscard]] LINFUSE_SHARED std::byte encode_scale(float scale) const {
    if (scales == ScaleType::kE4M3) return std::byte{float_to_fp8(scale, DType::kFloat8E4M3)};
    return static_cast<std::byte>(bits_of(scale) >> 23U);
  }

  [[nodiscard]] LINFUSE_SHARED bool is_scale(float scale) const {
    return std::isfinite(scale) &&
           (!has_byte_scales() || decode_scale(encode_scale(scale)) == scale);
  }
};

LINFUSE_SHARED constexpr FormatInfo info_of(Format format) {
  switch (format) {
    // clang-format off
#define LINFUSE_FORMAT(Name, ...) case Format::k##Name: return {__VA_ARGS__};
#include "formats/formats.def"
    // clang-format on
  }
  return {};
}

/// In the order of their values.
inline constexpr std::array kFormats{
#define LINFUSE_FORMAT(Name, ...) Format::k##Name,
#include "formats/formats.def"
};

/// Calls `visit` with the format as a constant.
template <class Visit>
void with_format(Format format, const Visit& visit) {
  switch (format) {
#define LINFUSE_FORMAT(Name, ...) \
  case Format::k##Name:           \
    return visit(std::integral_constant<Format, Format::k##Name>());
#include "formats/formats.def"
  }
}

inline std::ostream& operator<<(std::ostream& stream, Format format) {
  const char* name = info_of(format).name;
  return name != nullptr ? stream << name : stream << static_cast<int>(format);
}

}  // namespace linfuse
