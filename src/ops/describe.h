// The first step of every call: validate the arguments once, into a Problem.
#pragma once

#include "core/check.h"
#include "core/matmul_problem.h"
#include "core/problem.h"
#include "linfuse/linear.h"

namespace linfuse {

inline constexpr Check kCheckLinear{"linear"};
inline constexpr Check kCheckEmbeddingLora{"add_embedding_lora"};
inline constexpr Check kCheckAddLora{"add_lora"};

Problem describe(const LinearArgs& args);
Problem describe(const AddLoraArgs& args);
MatmulProblem describe(const MatmulArgs& args);
/// Its x is a column of integers: the input of each token that is 1.
Problem describe(const EmbeddingLoraArgs& args);

/// Checks that kernels can write `out` without racing with themselves.
Rows describe_output(const Check& check, std::string_view name, const TensorView& out);

}  // namespace linfuse
