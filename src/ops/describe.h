// The first step of every call: validate the arguments once, into a Problem.
#pragma once

#include <functional>

#include "core/check.h"
#include "core/footprint.h"
#include "core/matmul_problem.h"
#include "core/moe_problem.h"
#include "core/problem.h"
#include "linfuse/linear.h"

namespace linfuse {

inline constexpr Check kCheckLinear{"linear"};
inline constexpr Check kCheckEmbeddingLora{"add_embedding_lora"};
inline constexpr Check kCheckAddLora{"add_lora"};
inline constexpr Check kCheckMoe{"moe"};

Problem describe(const LinearArgs& args);
Problem describe(const AddLoraArgs& args);
MatmulProblem describe(const MatmulArgs& args);
MoeProblem describe(const MoeArgs& args);
/// Its x is a column of integers: the input of each token that is 1.
Problem describe(const EmbeddingLoraArgs& args);

/// Calls `visit` with the name and the memory of each tensor that the call reads.
void for_each_input(const MoeProblem& problem,
                    const std::function<void(std::string_view, const Footprint&)>& visit);

/// Checks that kernels can write `out` without racing with themselves.
Rows describe_output(const Check& check, std::string_view name, const TensorView& out);

}  // namespace linfuse
