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
#include "linfuse/weight.h"

namespace linfuse {

/// A group of scales is a whole number of these, which is a run of 4-bit codes.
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

  /// It lets a stored integer become a float's low bits.
  [[nodiscard]] LINFUSE_SHARED constexpr int bias() const { return 1 << (bits - 1); }
  [[nodiscard]] constexpr bool has_zero_points() const { return encoding == Encoding::kInteger; }

  struct Range {
    float lowest;
    float highest;
  };

  [[nodiscard]] LINFUSE_SHARED constexpr Range codes() const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: return {static_cast<float>(-bias()), static_cast<float>(bias() - 1)};
      case Encoding::kE4M3: return {-kLargestE4M3, kLargestE4M3};
    }
    return {-INFINITY, INFINITY};
  }

  /// How the caller holds a quantised format's codes, one to a byte.
  [[nodiscard]] constexpr DType code_dtype() const {
    switch (encoding) {
      case Encoding::kNone:
      case Encoding::kInteger: break;
      case Encoding::kE4M3: return DType::kFloat8E4M3;
    }
    return DType::kInt8;
  }

  /// The code with the bits `stored`, as `code_dtype` holds it.
  [[nodiscard]] LINFUSE_SHARED constexpr std::byte callers_code(int stored) const {
    switch (encoding) {
      case Encoding::kNone:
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
    }
    return NAN;
  }

  /// `code` must be one of the format's.
  [[nodiscard]] LINFUSE_SHARED std::byte encode(float code) const {
    switch (encoding) {
      case Encoding::kNone: break;
      case Encoding::kInteger: return static_cast<std::byte>(static_cast<int>(code) + bias());
      case Encoding::kE4M3: return std::byte{float_to_fp8(code, DType::kFloat8E4M3)};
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
    }
    return steps;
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
