// The rules that both targets share.
#include <algorithm>

#include "core/dtype.h"
#include "graph/constants.h"
#include "graph/target.h"

namespace linfuse::graph {

void check_shape_and_rounding(const Candidate& c) {
  for (int branch = 0; branch < Match::kBranches && c.match.has(Role::kProduct, branch); ++branch) {
    const Type& product = c.body[c.match(Role::kProduct, branch)].type;
    if (product.shape != c.result().shape) {
      refuse_match("the product is ", product, ", which is broadcast to ", c.result());
    }
  }
  const DType in = c[Role::kX].type.dtype;
  const DType wide_enough = is_floating(in) ? in : c.result().dtype;
  for (const Value value : c.match.nodes) {
    const Node& node = c.body[value];
    if (node.op == Op::kTranspose) continue;
    const DType dtype = node.type.dtype;
    const bool exact_integer = is_integer(dtype) && dtype != DType::kInt8 && node.op != Op::kCast &&
                               node.op != Op::kMultiply;
    const bool rounds_early = value != c.match.root() && dtype != DType::kFloat32 &&
                              (dtype != wide_enough || is_fp8(dtype));
    if (!exact_integer && (rounds_early || is_integer(dtype))) {
      refuse_match(mention(c.body, value), " rounds to ", dtype, ", which a fused call would not");
    }
  }
}

Call product_call(const Candidate& c) {
  check_shape_and_rounding(c);
  return {.x = {c.match(Role::kX)},
          .branches = {{.weight = {c.match(Role::kWeight)}, .bias = c.match(Role::kBias)}},
          .activation =
              c.match.has(Role::kActivation) ? c[Role::kActivation].activation : Activation::kNone};
}

void add_scale(const Candidate& c, Value scale, Call& call) {
  if (c[Role::kX].axes() < 2 || c[Role::kWeight].axes() < 2) {
    refuse_match("a product with a vector takes no scales");
  }
  const std::vector<Axis>& shape = c.body[scale].type.shape;
  const bool single = std::ranges::all_of(shape, [](const Axis& axis) { return axis == 1; });
  const bool by_column = single ? call.scale_a != kNoValue : shape.back() != 1;
  Value& place = by_column ? call.scale_b : call.scale_a;
  Value& other = by_column ? call.scale_a : call.scale_b;
  if (place != kNoValue) {
    const bool can_move =
        std::ranges::all_of(c.body[place].type.shape, [](const Axis& axis) { return axis == 1; });
    if (!can_move || other != kNoValue) refuse_match("both scales vary along the same axis");
    other = place;
  }
  place = scale;
}

Value dequantize_scale(const Candidate& c) {
  const Node& node = c[Role::kDequantize];
  const Value scale = node.operands[1];
  if (c.body[scale].axes() > 0 && node.axis != node.axes() - 1) {
    refuse_match("dequantize is not along the last axis");
  }
  if (node.operands.size() < 3) return scale;
  const Node& zero = c.body[node.operands[2]];
  if (zero.op != Op::kConstant || !std::ranges::all_of(host_values(zero.data, c.options.stream),
                                                       [](float value) { return value == 0; })) {
    refuse_match("the zero point of dequantize is not a constant 0");
  }
  return scale;
}

}  // namespace linfuse::graph
