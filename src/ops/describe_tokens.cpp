#include "ops/describe_tokens.h"

#include <algorithm>

namespace linfuse {
namespace {

bool has_leading_axes_of(const TensorView& tensor, const TensorView& x) {
  return std::equal(x.sizes.begin(), x.sizes.begin() + x.axes - 1, tensor.sizes.begin());
}

}  // namespace

Problem describe_input(const Check& check, const TensorView& x, std::int64_t k) {
  if (x.axes == 0 || x.sizes[x.axes - 1] != k) {
    check.fail("x has shape ", shape_text(x), ", expected [..., ", k, "]");
  }
  check.floating("x", x.dtype);
  check.row_major("x", x);
  Problem problem;
  problem.device = x.device;
  problem.tokens = 1;
  for (int axis = 0; axis + 1 < x.axes; ++axis) problem.tokens *= x.sizes[axis];
  problem.k = k;
  problem.x = rows_of(x);
  return problem;
}

void check_rows_of_tokens(const Check& check, std::string_view name, const TensorView& tensor,
                          const TensorView& x, std::int64_t columns) {
  if (tensor.axes != x.axes || !has_leading_axes_of(tensor, x) ||
      tensor.sizes[x.axes - 1] != columns) {
    TensorView expected = x;
    expected.sizes[x.axes - 1] = columns;
    check.fail(name, " has shape ", shape_text(tensor), ", expected ", shape_text(expected));
  }
  check.device(name, tensor.device, x.device);
  check.row_major(name, tensor);
}

void check_per_token(const Check& check, std::string_view name, const TensorView& tensor,
                     const TensorView& x, std::int64_t columns) {
  check_rows_of_tokens(check, name, tensor, x, columns);
  check.floating(name, tensor.dtype);
}

void check_index_type(const Check& check, std::string_view name, DType dtype) {
  if (dtype != DType::kInt32 && dtype != DType::kInt64) {
    check.fail(name, " is ", dtype, ", expected int32 or int64");
  }
}

Rows describe_ids(const Check& check, std::string_view name, const TensorView& ids,
                  const TensorView& x, std::int64_t tokens) {
  const bool flat = ids.axes == 1 && ids.sizes[0] == tokens;
  if (!flat && !(ids.axes == x.axes - 1 && has_leading_axes_of(ids, x))) {
    check.fail(name, " has shape ", shape_text(ids), ", expected one id for each of the ", tokens,
               " tokens of ", shape_text(x));
  }
  check_index_type(check, name, ids.dtype);
  check.device(name, ids.device, x.device);
  const std::optional<std::int64_t> stride = tokens == 0 ? 1 : common_stride(ids, ids.axes);
  if (!stride) check.fail(name, " is not evenly strided, expected a contiguous tensor");
  return {.data = ids.data, .stride = *stride, .dtype = ids.dtype};
}

AdapterData describe_adapters(const Check& check, const PoolView& pool, const TensorView& ids,
                              const TensorView& x, const Problem& problem, int experts,
                              std::string_view name) {
  if (pool.table == nullptr || pool.slices < 1)
    check.fail(name, " has no table, expected AdapterPool::view()");
  if (pool.experts != experts) {
    const auto text = [](int count) {
      return count > 0 ? concat(count, " experts") : "a plain layer";
    };
    check.fail(name, " is for ", text(pool.experts), ", expected a pool for ", text(experts));
  }
  if (pool.k != problem.k || pool.n != problem.n) {
    check.fail(name, " maps ", pool.k, " inputs to ", pool.n, " outputs, expected ", problem.k,
               " to ", problem.n);
  }
  if (pool.dtype != x.dtype)
    check.fail(name, " is ", pool.dtype, ", expected ", x.dtype, " like x");
  check.device(name, pool.device, x.device);
  return {.table = pool.table,
          .slices = pool.slices,
          .slots = pool.slots * std::max(experts, 1),
          .max_rank = pool.max_rank,
          .ids = describe_ids(check, "adapter_ids", ids, x, problem.tokens)};
}

}  // namespace linfuse
