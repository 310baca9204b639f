// The patterns of linfuse's own calls. Their rules find each argument, and the planner has the last
// word.
#include <algorithm>
#include <cmath>

#include "core/dtype.h"
#include "formats/codes.h"
#include "graph/calls.h"
#include "graph/constants.h"
#include "graph/target.h"

namespace linfuse::graph {
namespace {

/// Reads through transpositions. They stay in the graph for any other user.
Operand untransposed(const Body& body, Operand operand) {
  constexpr int kMostSteps = 4;  // so that the time stays linear in a long shared chain
  for (int step = 0; step < kMostSteps && body[operand.value].swaps_last_axes(); ++step) {
    operand = {body[operand.value].operands[0], !operand.transposed};
  }
  return operand;
}

/// Replaces a dequantised weight by its codes.
void read_codes(const Candidate& c, Branch& branch) {
  const Node& node = c.body[branch.weight.value];
  const Operand codes = untransposed(c.body, {node.operands[0], branch.weight.transposed});
  branch.weight_scale = node.operands[1];
  branch.weight_zero = node.operands.size() > 2 ? node.operands[2] : kNoValue;
  const int channel_axis = branch.weight.transposed ? 0 : 1;
  branch.weight = codes;
  if (!is_bound(c.body, c.options, codes.value)) refuse_match("its codes are not a bound constant");
  if (c.body[codes.value].type.dtype != DType::kInt8) refuse_match("its codes are not int8");
  for (const Value value : std::span(node.operands).subspan(1)) {
    if (!is_bound(c.body, c.options, value))
      refuse_match(mention(c.body, value), " is not a bound constant");
    if (c.body[value].axes() > 0 && node.axis != channel_axis)
      refuse_match("its scales vary along K");
    const auto valid = [&](float v) {
      return value == branch.weight_zero ? is_zero_point(Format::kInt8, v) : std::isfinite(v);
    };
    if (!std::ranges::all_of(host_values(c.body[value].data, c.options.stream), valid)) {
      refuse_match("its scales must be finite, and its zero points whole numbers from -128 to 128");
    }
  }
}

void read_adapter(const Candidate& c, int index, Branch& branch) {
  Value input = c.match(Role::kLoraX, index);
  const Node& cast = c.body[input];
  if (input != c.match(Role::kX) && cast.op == Op::kCast && cast.type.dtype == DType::kFloat32 &&
      cast.epoch == c.body[c.match.root()].epoch) {
    input = cast.operands[0];
  }
  if (input != c.match(Role::kX))
    refuse_match("the low-rank branch has another input than the base");
  for (const Role role : {Role::kLoraA, Role::kLoraB}) {
    const Type& factor = c.body[c.match(role, index)].type;
    if (factor.shape.size() != 2 || std::ranges::any_of(factor.shape, &Axis::is_symbolic)) {
      refuse_match("a low-rank factor is ", factor, ", not a matrix of a fixed size");
    }
  }
  branch.lora_a = untransposed(c.body, {c.match(Role::kLoraA, index)});
  branch.lora_b = untransposed(c.body, {c.match(Role::kLoraB, index)});
  if (!c.match.has(Role::kLoraScale, index)) return;
  const Node& scale = c.body[c.match(Role::kLoraScale, index)];
  if (scale.op != Op::kConstant || scale.data.elements() != 1) {
    refuse_match("the scale of the low-rank branch is not one constant number");
  }
  branch.lora_scale = host_values(scale.data, c.options.stream).front();
}

Branch read_branch(const Candidate& c, int index, bool as_codes) {
  if (c.match(Role::kX, index) != c.match(Role::kX))
    refuse_match("gate and up have different inputs");
  Branch branch{.weight = untransposed(c.body, {c.match(Role::kWeight, index)}),
                .bias = c.match(Role::kBias, index)};
  const Node& weight = c.body[branch.weight.value];
  if (weight.axes() != 2) refuse_match("the weight is ", weight.type, ", not one matrix");
  if (as_codes) {
    read_codes(c, branch);
  } else if (!branch.weight.transposed && !is_bound(c.body, c.options, branch.weight.value)) {
    refuse_match("the weight is stored [K, N] and is not a bound constant, which could be packed");
  }
  if (c.match.has(Role::kLoraX, index)) read_adapter(c, index, branch);
  return branch;
}

Call layer_call(const Candidate& c, bool as_codes) {
  Call call = product_call(c);
  call.is_layer = true;
  call.gated = c.match.has(Role::kProduct, 1);
  call.residual = c.match(Role::kResidual);
  call.branches = {read_branch(c, 0, as_codes)};
  if (call.gated) call.branches.push_back(read_branch(c, 1, as_codes));
  ask_planner(c.body, c.options.device, call, c.match.root());
  return call;
}

Call dense_rules(const Candidate& c) { return layer_call(c, false); }
Call quantized_rules(const Candidate& c) { return layer_call(c, true); }

Call matmul_rules(const Candidate& c) {
  Call call = product_call(c);
  call.x = untransposed(c.body, call.x);
  Operand& weight = call.branches[0].weight;
  weight = untransposed(c.body, weight);
  if (c.match.has(Role::kBias) && c[Role::kWeight].axes() < 2) {
    refuse_match("a product with a vector takes no bias");
  }
  if (c.match.has(Role::kDequantize)) add_scale(c, dequantize_scale(c), call);
  for (const Role role : {Role::kScale, Role::kSecondScale}) {
    if (c.match.has(role)) add_scale(c, c.match(role), call);
  }
  const bool scaled = call.scale_a != kNoValue || call.scale_b != kNoValue;
  if (scaled && is_floating(c[Role::kX].type.dtype) && weight.transposed &&
      c[Role::kWeight].axes() == 2) {
    refuse_match("without the scale this is a layer, whose kernels are faster");
  }
  ask_planner(c.body, c.options.device, call, c.match.root());
  return call;
}

using P = Pattern;

P cast(const P& x) { return P::node(Op::kCast, {x}); }
P activate(const P& x) { return P::activation(x); }
P add_bias(const P& x) { return x + P::any(Role::kBias); }
P add_residual(const P& x) { return x + P::any(Role::kResidual); }

P add_adapter(const P& base) {
  const P scale = P::any(Role::kLoraScale);
  const P b = P::any(Role::kLoraB);
  const P shrunk = P::node(Op::kMatmul, {P::any(Role::kLoraX), P::any(Role::kLoraA)});
  const P expanded = P::node(Op::kMatmul, {shrunk, b});
  const P delta =
      P::either({expanded, expanded * scale, P::node(Op::kMatmul, {shrunk * scale, b})});
  return base + P::followed_by_any(delta, {cast});
}

P apply_scales(const P& x) {
  const P first = P::any(Role::kScale);
  const P second = P::any(Role::kSecondScale);
  return P::either({x * first * second, x * (first * second), x * first,
                    P::node(Op::kDequantize, {x}, Role::kDequantize)});
}

bool is_layer_input(const Body& body, Value value) { return is_floating(body[value].type.dtype); }

/// An adapter is looked for first, as with one token its result would pass for a bias.
P sums_of(const P& weight) {
  const P product =
      P::node(Op::kMatmul, {P::any(Role::kX, is_layer_input), weight}, Role::kProduct);
  const P biased = P::followed_by_any(product, {add_bias});
  return P::followed_by_any(
      P::either({add_adapter(biased), add_bias(add_adapter(product)), biased}), {cast});
}

P layer(const P& weight) {
  return P::followed_by_any(sums_of(weight), {activate, cast, add_residual, cast});
}

P gated_layer(const P& weight) {
  const P gated = activate(sums_of(weight)) * P::second(sums_of(weight));
  return P::followed_by_any(gated, {cast, add_residual, cast});
}

P scaled_product(const P& weight) {
  const P product = P::node(Op::kMatmul, {P::any(Role::kX), weight}, Role::kProduct);
  return P::followed_by_any(product, {cast, apply_scales, cast, add_bias, activate, cast});
}

bool is_dequantized(const Body& body, Value value) {
  return body[untransposed(body, {value}).value].op == Op::kDequantize;
}

}  // namespace

std::span<const PatternEntry> native_patterns() {
  static const P weight = P::any(Role::kWeight);
  static const P codes = P::any(Role::kWeight, is_dequantized);
  static const PatternEntry table[] = {
      {"quantized_gated_layer", gated_layer(codes), quantized_rules},
      {"gated_layer", gated_layer(weight), dense_rules},
      {"quantized_layer", layer(codes), quantized_rules},
      {"layer", layer(weight), dense_rules},
      {"matmul", scaled_product(weight), matmul_rules},
  };
  return table;
}

}  // namespace linfuse::graph
