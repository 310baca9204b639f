#include "ops/describe.h"

#include <algorithm>

#include "core/activation.h"
#include "core/footprint.h"
#include "ops/describe_weight.h"

namespace linfuse {
namespace {

void check_out_overlaps_nothing(const Check& check, std::string_view out_name, const Problem& p) {
  const Footprint out(p.out, p.tokens, p.columns());
  const auto check_apart = [&](std::string_view name, const Footprint& input) {
    if (overlap(out, input)) check.fail(out_name, " overlaps ", name, ", expected its own memory");
  };
  if (is_integer(p.x.dtype)) {
    check_apart("tokens", {p.x, p.tokens, 1});
  } else {
    check_apart("x", {p.x, p.tokens, p.k});
  }
  check_apart("bias", {p.bias, 1, p.n});
  check_apart("adapter_ids", {p.adapters.ids, p.tokens, 1});
  if (const Footprint residual(p.residual, p.tokens, p.columns()); residual != out) {
    check_apart("residual", residual);
  }
  for_each_footprint(p.weight, p.k, p.x.dtype,
                     [&](const Footprint& array) { check_apart("weight", array); });
}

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

bool has_leading_axes_of(const TensorView& tensor, const TensorView& x) {
  return std::equal(x.sizes.begin(), x.sizes.begin() + x.axes - 1, tensor.sizes.begin());
}

/// Checks a tensor that has `columns` values for each token of `x`.
void check_per_token(const Check& check, std::string_view name, const TensorView& tensor,
                     const TensorView& x, std::int64_t columns) {
  if (tensor.axes != x.axes || !has_leading_axes_of(tensor, x) ||
      tensor.sizes[x.axes - 1] != columns) {
    TensorView expected = x;
    expected.sizes[x.axes - 1] = columns;
    check.fail(name, " has shape ", shape_text(tensor), ", expected ", shape_text(expected));
  }
  check.floating(name, tensor.dtype);
  check.device(name, tensor.device, x.device);
  check.row_major(name, tensor);
}

Rows describe_ids(const Check& check, std::string_view name, const TensorView& ids,
                  const TensorView& x, std::int64_t tokens) {
  const bool flat = ids.axes == 1 && ids.sizes[0] == tokens;
  if (!flat && !(ids.axes == x.axes - 1 && has_leading_axes_of(ids, x))) {
    check.fail(name, " has shape ", shape_text(ids), ", expected one id for each of the ", tokens,
               " tokens of ", shape_text(x));
  }
  if (ids.dtype != DType::kInt32 && ids.dtype != DType::kInt64) {
    check.fail(name, " is ", ids.dtype, ", expected int32 or int64");
  }
  check.device(name, ids.device, x.device);
  const std::optional<std::int64_t> stride = tokens == 0 ? 1 : common_stride(ids, ids.axes);
  if (!stride) check.fail(name, " is not evenly strided, expected a contiguous tensor");
  return {.data = ids.data, .stride = *stride, .dtype = ids.dtype};
}

AdapterData describe_adapters(const Check& check, const PoolView& pool, const TensorView& ids,
                              const TensorView& x, const Problem& problem) {
  if (pool.table == nullptr || pool.slices < 1)
    check.fail("adapters has no table, expected AdapterPool::view()");
  if (pool.k != problem.k || pool.n != problem.n) {
    check.fail("adapters maps ", pool.k, " inputs to ", pool.n, " outputs, expected ", problem.k,
               " to ", problem.n);
  }
  if (pool.dtype != x.dtype) {
    check.fail("adapters is ", pool.dtype, ", expected ", x.dtype, " like x");
  }
  check.device("adapters", pool.device, x.device);
  return {.table = pool.table,
          .slices = pool.slices,
          .slots = pool.slots,
          .max_rank = pool.max_rank,
          .ids = describe_ids(check, "adapter_ids", ids, x, problem.tokens)};
}

}  // namespace

Rows describe_output(const Check& check, std::string_view name, const TensorView& out) {
  check.floating(name, out.dtype);
  check.row_major(name, out);
  const Rows rows = rows_of(out);
  if (rows.stride < out.sizes[out.axes - 1]) {
    check.fail(name, " has rows of ", out.sizes[out.axes - 1], " at a stride of ", rows.stride,
               ", expected rows that do not overlap");
  }
  return rows;
}

Problem describe(const LinearArgs& args) {
  const Check& check = kCheckLinear;
  const WeightData weight = describe(check, args.weight);
  Problem problem = describe_input(check, args.x, args.weight.k);
  problem.weight = weight;
  problem.n = args.weight.rows();
  problem.gate = args.weight.gate;
  const TensorView& first_part = args.weight.parts[0];
  check.device("weight", first_part.device, problem.device);
  if (weight.format == Format::kDense && first_part.dtype != args.x.dtype) {
    check.fail("weight is ", first_part.dtype, ", expected ", args.x.dtype, " like x");
  }

  check.range("activation", static_cast<int>(args.activation), 0, kLastActivation);
  problem.activation = args.activation;
  if (args.bias) {
    check.shape("bias", *args.bias, {problem.n});
    check.floating("bias", args.bias->dtype);
    check.device("bias", args.bias->device, problem.device);
    check.row_major("bias", *args.bias);
    problem.bias = rows_of(*args.bias);
  }
  if (args.adapters && args.adapter_ids) {
    problem.adapters = describe_adapters(check, *args.adapters, *args.adapter_ids, args.x, problem);
  } else if (args.adapters || args.adapter_ids) {
    check.fail("got only ", args.adapters ? "adapters" : "adapter_ids",
               ", expected both adapters and adapter_ids");
  }
  if (args.residual) {
    check_per_token(check, "residual", *args.residual, args.x, problem.columns());
    problem.residual = rows_of(*args.residual);
  }
  check_per_token(check, "out", args.out, args.x, problem.columns());
  problem.out = describe_output(check, "out", args.out);
  check_out_overlaps_nothing(check, "out", problem);
  return problem;
}

Problem describe(const AddLoraArgs& args) {
  const Check& check = kCheckAddLora;
  Problem problem = describe_input(check, args.x, args.adapters.k);
  problem.n = args.adapters.n;
  problem.adapters = describe_adapters(check, args.adapters, args.adapter_ids, args.x, problem);
  check_per_token(check, "y", args.y, args.x, problem.n);
  problem.out = describe_output(check, "y", args.y);
  problem.residual = problem.out;
  check_out_overlaps_nothing(check, "y", problem);
  return problem;
}

Problem describe(const EmbeddingLoraArgs& args) {
  const Check& check = kCheckEmbeddingLora;
  const TensorView& y = args.y;
  if (y.axes == 0 || y.sizes[y.axes - 1] != args.adapters.n) {
    check.fail("y has shape ", shape_text(y), ", expected [..., ", args.adapters.n, "]");
  }
  check.dtype("y", y.dtype, args.adapters.dtype);
  Problem problem{.device = y.device, .k = args.adapters.k, .n = args.adapters.n};
  problem.residual = problem.out = describe_output(check, "y", y);
  problem.tokens = y.elements() / std::max<std::int64_t>(problem.n, 1);
  problem.x = describe_ids(check, "tokens", args.tokens, y, problem.tokens);
  problem.adapters = describe_adapters(check, args.adapters, args.adapter_ids, y, problem);
  check_out_overlaps_nothing(check, "y", problem);
  return problem;
}

}  // namespace linfuse
