// The patterns and acceptance rules of TVM's cuBLAS offload. Where TVM looks only at a product of
// axes, or at the type of the sums, these look at the axes themselves and at the type stored.
#include <algorithm>

#include "core/dtype.h"
#include "graph/calls.h"
#include "graph/target.h"

namespace linfuse::graph {
namespace {

using Shape = std::vector<Axis>;

bool is_multiple(const Axis& axis, int multiple) {
  return !axis.is_symbolic() && axis.size % multiple == 0;
}

/// The axes before the last `trailing`, without those of one element.
Shape leading_axes(const Type& type, int trailing) {
  Shape axes(type.shape.begin(),
             type.shape.end() - std::min<std::ptrdiff_t>(trailing, std::ssize(type.shape)));
  std::erase(axes, Axis(1));
  return axes;
}

void check_int8(const Candidate& c) {
  const Axis& k = c[Role::kX].type.shape.back();
  const Axis& stored = c[Role::kWeight].type.shape.back();
  if (!is_multiple(k, 4) || !is_multiple(stored, 4)) {
    refuse_match("int8 needs multiples of 4, and K is ", k, " and the weight's last axis ", stored);
  }
  if (c.match.has(Role::kBias)) refuse_match("int8 takes no bias");
}

void check_fp8(const Candidate& c) {
  const Type& out = c.result();
  if (c[Role::kX].type.dtype != DType::kFloat8E4M3 ||
      c[Role::kWeight].type.dtype != DType::kFloat8E4M3) {
    refuse_match("fp8 operands must both be ", DType::kFloat8E4M3);
  }
  if (out.dtype == DType::kFloat8E5M2) refuse_match("e4m3 operands cannot give ", out.dtype);
  if (!c.match.has(Role::kTranspose)) refuse_match("fp8 needs a transposed weight");
  const Axis& k = c[Role::kX].type.shape.back();
  if (!is_multiple(k, 16) || !is_multiple(out.shape.back(), 16 / size_of(out.dtype))) {
    refuse_match("fp8 needs rows in multiples of 16 bytes, and K is ", k, " and the result ", out);
  }
}

void check_batches(const Candidate& c) {
  const Shape x = leading_axes(c[Role::kX].type, 2);
  const Shape y = leading_axes(c[Role::kWeight].type, 2);
  const auto lone_symbol = [](const Shape& axes) {
    return axes.size() == 1 && axes[0].is_symbolic();
  };
  if (y.empty() || lone_symbol(x) || lone_symbol(y) || (x == y && x == leading_axes(c.result(), 2)))
    return;
  refuse_match("the batches of ", c[Role::kX].type, " and ", c[Role::kWeight].type, " differ");
}

void add_scales(const Candidate& c, Call& call) {
  if (c.match.has(Role::kDequantize)) {
    const std::vector<Value>& operands = c[Role::kDequantize].operands;
    if (std::any_of(operands.begin() + 1, operands.end(), [&](Value value) {
          return c.body[value].op != Op::kConstant || c.body[value].axes() > 0;
        })) {
      refuse_match("the scale and zero point of dequantize must be constants with no axes");
    }
    add_scale(c, dequantize_scale(c), call);
  }
  for (const Role role : {Role::kScale, Role::kSecondScale}) {
    if (!c.match.has(role)) continue;
    if (c[role].type.shape != Shape{1}) refuse_match("a scale is ", c[role].type, ", not [1]");
    add_scale(c, c.match(role), call);
  }
}

Call rules(const Candidate& c) {
  const Type& x = c[Role::kX].type;
  if (c[Role::kX].axes() < 2 || c[Role::kWeight].axes() < 2) refuse_match("an operand is a vector");
  if (c.match.has(Role::kTranspose) && !c[Role::kTranspose].swaps_last_axes()) {
    refuse_match("the weight's transposition is not of its last two axes");
  }
  if (x.shape.back().is_symbolic()) refuse_match("K is the symbol ", x.shape.back());
  if (x.dtype == DType::kInt8) check_int8(c);
  if (is_fp8(x.dtype)) check_fp8(c);
  if (c.match.has(Role::kBias) && !leading_axes(c[Role::kBias].type, 1).empty()) {
    refuse_match("the addend is ", c[Role::kBias].type, ", not a vector");
  }
  check_batches(c);
  Call call = product_call(c);
  call.branches[0].weight.transposed = c.match.has(Role::kTranspose);
  add_scales(c, call);
  ask_planner(c.body, c.options.device, call, c.match.root());
  return call;
}

}  // namespace

std::span<const PatternEntry> cublas_patterns() {
  using P = Pattern;
  static const P x = P::any(Role::kX);
  static const P y = P::any(Role::kWeight);
  static const P bias = P::any(Role::kBias);
  static const P plain = P::node(Op::kMatmul, {x, y}, Role::kProduct);
  static const P transposed =
      P::node(Op::kMatmul, {x, P::node(Op::kTranspose, {y}, Role::kTranspose)}, Role::kProduct);
  static const P scales = P::any(Role::kScale) * P::any(Role::kSecondScale);
  constexpr Activation kRelu = Activation::kRelu;
  constexpr Activation kGelu = Activation::kGelu;
  static const PatternEntry table[] = {
      {"cublas.matmul_transposed_multiply", P::node(Op::kCast, {transposed * scales}), rules},
      {"cublas.matmul_transposed_dequantize",
       P::node(Op::kDequantize, {transposed}, Role::kDequantize), rules},
      {"cublas.matmul_transposed_bias_gelu", P::activation(transposed + bias, kGelu), rules},
      {"cublas.matmul_transposed_bias_relu", P::activation(transposed + bias, kRelu), rules},
      {"cublas.matmul_transposed_bias", transposed + bias, rules},
      {"cublas.matmul_transposed", transposed, rules},
      {"cublas.matmul_bias_gelu", P::activation(plain + bias, kGelu), rules},
      {"cublas.matmul_bias_relu", P::activation(plain + bias, kRelu), rules},
      {"cublas.matmul_bias", plain + bias, rules},
      {"cublas.matmul", plain, rules},
  };
  return table;
}

}  // namespace linfuse::graph
