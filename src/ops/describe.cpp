#include "ops/describe.h"

#include <algorithm>
#include <cmath>

#include "core/activation.h"
#include "core/footprint.h"
#include "ops/describe_tokens.h"
#include "ops/describe_weight.h"

namespace linfuse {
namespace {

/// Beyond this, a GPU would have to change to another kernel.
constexpr std::int64_t kMaxInvariantTokens = 1 << 23;

/// Refuses a `written` tensor that overlaps an input, unless it is all of one that it may replace.
void check_overlaps(const Check& check, const Problem& p, std::string_view written_name,
                    const Footprint& written, std::initializer_list<const Rows*> replaceable) {
  const auto check_apart = [&](std::string_view name, const Footprint& input) {
    if (overlap(written, input))
      check.fail(written_name, " overlaps ", name, ", expected its own memory");
  };
  const auto check_rows = [&](std::string_view name, const Rows& rows, std::int64_t columns) {
    const Footprint input(rows, p.tokens, columns);
    if (input != written || std::ranges::count(replaceable, &rows) == 0) check_apart(name, input);
  };
  const bool embeds = is_integer(p.x.dtype);
  check_rows(embeds ? "tokens" : "x", p.x, embeds ? 1 : p.k);
  check_rows("adapter_ids", p.adapters.ids, 1);
  check_rows("residual", p.residual, p.columns());
  check_rows("norm_residual", p.norm.residual, p.k);
  check_apart("bias", {p.bias, 1, p.n});
  check_apart("norm_weight", {p.norm.weight, 1, p.k});
  for_each_footprint(p.weight, p.k, p.x.dtype,
                     [&](const Footprint& array) { check_apart("weight", array); });
}

void check_out_overlaps_nothing(const Check& check, std::string_view out_name, const Problem& p) {
  const Footprint out(p.out, p.tokens, p.columns());
  check_overlaps(check, p, out_name, out, {&p.residual});
  if (p.norm.sum.data == nullptr) return;
  const Footprint sum(p.norm.sum, p.tokens, p.k);
  const bool in_place = p.norm.sum == p.norm.residual;
  check_overlaps(check, p, in_place ? "norm_residual" : "norm_sum", sum, {&p.x, &p.norm.residual});
  if (overlap(out, sum)) check.fail(out_name, " overlaps norm_sum, expected its own memory");
}

Rows describe_vector(const Check& check, std::string_view name, const TensorView& vector,
                     std::int64_t length, Device device) {
  check.shape(name, vector, {length});
  check.floating(name, vector.dtype);
  check.device(name, vector.device, device);
  check.row_major(name, vector);
  return rows_of(vector);
}

NormData describe_norm(const Check& check, const InputNorm& norm, const TensorView& x,
                       std::int64_t k) {
  NormData data{.weight = describe_vector(check, "norm_weight", norm.weight, k, x.device),
                .eps = norm.eps};
  if (!std::isfinite(norm.eps) || norm.eps < 0) {
    check.fail("norm_eps is ", norm.eps, ", expected a finite number from 0 up");
  }
  const auto check_like_x = [&](std::string_view name, const TensorView& tensor) {
    check_per_token(check, name, tensor, x, k);
    if (tensor.dtype != x.dtype)
      check.fail(name, " is ", tensor.dtype, ", expected ", x.dtype, " like x");
  };
  if (norm.residual) {
    check_like_x("norm_residual", *norm.residual);
    if (norm.sum) check_like_x("norm_sum", *norm.sum);
    data.residual = rows_of(*norm.residual);
    data.sum = describe_output(check, norm.sum ? "norm_sum" : "norm_residual",
                               norm.sum.value_or(*norm.residual));
  } else if (norm.sum) {
    check.fail("got only norm_sum, expected norm_residual with it");
  }
  return k > 0 ? data : NormData{};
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
  if (args.bias)
    problem.bias = describe_vector(check, "bias", *args.bias, problem.n, problem.device);
  if (args.norm) problem.norm = describe_norm(check, *args.norm, args.x, problem.k);
  problem.batch_invariant = args.batch_invariant;
  if (args.batch_invariant && problem.device.type == DeviceType::kCuda) {
    check.range("with batch_invariant, the number of tokens", problem.tokens, 0,
                kMaxInvariantTokens);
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
