// Validating x, and the arguments that have something for each of its tokens.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "core/problem.h"

namespace linfuse {

/// A problem with only its device, tokens, K and x.
Problem describe_input(const Check& check, const TensorView& x, std::int64_t k);

/// Checks a tensor that has `columns` values for each token of `x`.
void check_rows_of_tokens(const Check& check, std::string_view name, const TensorView& tensor,
                          const TensorView& x, std::int64_t columns);
/// The same, and that they are floating.
void check_per_token(const Check& check, std::string_view name, const TensorView& tensor,
                     const TensorView& x, std::int64_t columns);
void check_index_type(const Check& check, std::string_view name, DType dtype);

/// One integer for each token.
Rows describe_ids(const Check& check, std::string_view name, const TensorView& ids,
                  const TensorView& x, std::int64_t tokens);

AdapterData describe_adapters(const Check& check, const PoolView& pool, const TensorView& ids,
                              const TensorView& x, const Problem& problem, int experts = 0,
                              std::string_view name = "adapters");

}  // namespace linfuse
