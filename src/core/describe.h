// The first step of every call: validate the arguments once, into a Problem.
#pragma once

#include "core/check.h"
#include "core/problem.h"
#include "linfuse/linear.h"

namespace linfuse {

inline constexpr Check kCheckLinear{"linear"};
inline constexpr Check kCheckAddLora{"add_lora"};

Problem describe(const LinearArgs& args);
Problem describe(const AddLoraArgs& args);

/// Checks that the parts of `weight` agree with each other.
WeightData describe(const Check& check, const WeightView& weight);

/// Checks that `rows` rows can be paired up as `gate` asks.
void check_gate(const Check& check, Gate gate, std::int64_t rows);

/// Checks that kernels can write `out` without racing with themselves.
Rows describe_output(const Check& check, std::string_view name, const TensorView& out);

}  // namespace linfuse
