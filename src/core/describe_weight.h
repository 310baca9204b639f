// Validating a weight, and the ways in which one may be quantised.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "core/check.h"
#include "core/problem.h"

namespace linfuse {

std::ostream& operator<<(std::ostream& stream, Format format);

/// How the caller holds a quantised format's codes.
constexpr DType code_dtype(Format format) {
  return format == Format::kFp8 ? DType::kFloat8E4M3 : DType::kInt8;
}

struct Scheme {
  Format format;
  std::int64_t group_size;
  bool zero_point;
  std::optional<ActivationQuantization> activations;
};

void check_scheme(const Check& check, const Scheme& scheme);

/// Checks that `rows` rows can be paired up as `gate` asks.
void check_gate(const Check& check, Gate gate, std::int64_t rows);

/// Checks that the parts of `weight` agree with each other.
WeightData describe(const Check& check, const WeightView& weight);

}  // namespace linfuse
