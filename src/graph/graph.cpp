// Building a graph, with the inference of each node's type.
#include <algorithm>
#include <cmath>
#include <iterator>

#include "core/activation.h"
#include "core/dtype.h"
#include "graph/body.h"

namespace linfuse::graph {
namespace {

using Shape = std::vector<Axis>;

const Type& type_of(const Check& check, const Body& body, std::string_view name, Value value) {
  if (value < 0 || value >= body.size()) {
    check.fail(name, " is ", value, ", expected one of this graph's ", body.size(), " values");
  }
  return body[value].type;
}

Value append(Body& body, Node node) {
  if (!body.nodes.empty()) {
    node.epoch = body.nodes.back().epoch + (body.nodes.back().has_effects ? 1 : 0);
  }
  body.nodes.push_back(std::move(node));
  return body.size() - 1;
}

void check_dtype(const Check& check, DType dtype) {
  if (size_of(dtype) == 0) check.fail("dtype is ", dtype, ", expected a DType");
}

void check_type(const Check& check, const Type& type) {
  check_dtype(check, type.dtype);
  check.range("the number of axes", std::ssize(type.shape), 0, TensorView::kMaxAxes);
  for (const Axis& axis : type.shape) {
    if (!axis.is_symbolic()) check.range("a size", axis.size, 0, INT64_MAX);
  }
}

int axis_of(const Check& check, const Type& type, int axis) {
  const auto axes = static_cast<int>(type.shape.size());
  if (axis < -axes || axis >= axes) check.fail("axis is ", axis, ", expected an axis of ", type);
  return axis < 0 ? axis + axes : axis;
}

/// A symbol matches only itself and 1, as nothing is known of its size.
std::optional<Shape> broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (std::size_t axis = 0; axis < a.size(); ++axis) {
    if (a[axis] == 1) a[axis] = b[axis];
    if (b[axis] != 1 && b[axis] != a[axis]) return std::nullopt;
  }
  return a;
}

DType promote(const Type& a, const Type& b) {
  if (is_floating(a.dtype) != is_floating(b.dtype)) return is_floating(a.dtype) ? a.dtype : b.dtype;
  if (a.shape.empty() != b.shape.empty()) return a.shape.empty() ? b.dtype : a.dtype;
  if (a.dtype != b.dtype && is_floating(a.dtype)) return DType::kFloat32;
  return size_of(a.dtype) > size_of(b.dtype) ? a.dtype : b.dtype;
}

Value append_binary(const Check& check, Body& body, Op op, Value a, Value b) {
  const Type& left = type_of(check, body, "a", a);
  const Type& right = type_of(check, body, "b", b);
  const std::optional<Shape> shape = broadcast(left.shape, right.shape);
  if (!shape || is_fp8(left.dtype) || is_fp8(right.dtype)) {
    check.fail("a is ", left, " and b is ", right, ", expected ",
               shape ? "a cast from fp8 first" : "shapes that broadcast");
  }
  return append(body, {op, {promote(left, right), *shape}, {a, b}});
}

std::optional<Shape> product_shape(const Shape& a, const Shape& b) {
  if (a.empty() || b.empty() || a.back() != b[b.size() > 1 ? b.size() - 2 : 0]) return std::nullopt;
  const auto batch = [](const Shape& shape) {
    return Shape(shape.begin(), shape.end() - std::min<std::ptrdiff_t>(std::ssize(shape), 2));
  };
  std::optional<Shape> shape = broadcast(batch(a), batch(b));
  if (shape && a.size() > 1) shape->push_back(a[a.size() - 2]);
  if (shape && b.size() > 1) shape->push_back(b.back());
  return shape;
}

}  // namespace

Graph::Graph() : body_(std::make_unique<Body>()) {}
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Value Graph::input(std::string name, Type type) {
  check_type(Check("Graph.input"), type);
  return body_->inputs.emplace_back(
      append(*body_, {Op::kInput, std::move(type), {}, std::move(name)}));
}

Value Graph::constant(const TensorView& data, Buffer owner) {
  return append(*body_, {.op = Op::kConstant,
                         .type = {data.dtype, {data.sizes.begin(), data.sizes.begin() + data.axes}},
                         .data = data,
                         .owner = std::move(owner)});
}

Value Graph::scalar(float value) {
  const auto owner = std::make_shared<float>(value);
  return constant({owner.get(), DType::kFloat32, Device{}, {}}, owner);
}

Value Graph::matmul(Value a, Value b, std::optional<DType> dtype) {
  const Check check("Graph.matmul");
  const Type& left = type_of(check, *body_, "a", a);
  const Type& right = type_of(check, *body_, "b", b);
  const auto fail = [&](const char* expected) {
    check.fail("a is ", left, " and b is ", right, ", expected ", expected);
  };
  const DType in = left.dtype;
  if (is_fp8(in) ? !is_fp8(right.dtype)
                 : right.dtype != in || (is_integer(in) && in != DType::kInt8)) {
    fail("both of one floating type, both fp8 or both int8");
  }
  const std::optional<Shape> shape = product_shape(left.shape, right.shape);
  if (!shape) fail("[..., M, K] and [..., K, N] with leading axes that broadcast");
  const Axis& k = left.shape.back();
  const DType integers =
      !k.is_symbolic() && k.size >= kInt32Products ? DType::kInt64 : DType::kInt32;
  const DType sums = in == DType::kInt8 ? integers : DType::kFloat32;
  const DType out = dtype.value_or(is_floating(in) ? in : sums);
  if (is_integer(out) && (in != DType::kInt8 || out == DType::kInt8)) {
    check.fail("dtype is ", out, ", expected a floating type, or int32 or int64 for int8 operands");
  }
  return append(*body_, {Op::kMatmul, {out, shape.value()}, {a, b}});
}

Value Graph::transpose(Value x, int first, int second) {
  const Check check("Graph.transpose");
  Node node{Op::kTranspose, type_of(check, *body_, "x", x), {x}};
  std::tie(node.axis, node.other_axis) =
      std::minmax({axis_of(check, node.type, first), axis_of(check, node.type, second)});
  std::swap(node.type.shape[node.axis], node.type.shape[node.other_axis]);
  return append(*body_, std::move(node));
}

Value Graph::add(Value a, Value b) {
  return append_binary(Check("Graph.add"), *body_, Op::kAdd, a, b);
}

Value Graph::multiply(Value a, Value b) {
  return append_binary(Check("Graph.multiply"), *body_, Op::kMultiply, a, b);
}

Value Graph::activation(Value x, Activation activation) {
  const Check check("Graph.activation");
  const Type& type = type_of(check, *body_, "x", x);
  check.range("activation", static_cast<int>(activation), static_cast<int>(Activation::kRelu),
              kLastActivation);
  if (activation != Activation::kRelu || is_fp8(type.dtype)) check.floating("x", type.dtype);
  return append(*body_,
                {.op = Op::kActivation, .type = type, .operands = {x}, .activation = activation});
}

Value Graph::cast(Value x, DType dtype) {
  const Check check("Graph.cast");
  check_dtype(check, dtype);
  return append(*body_, {Op::kCast, {dtype, type_of(check, *body_, "x", x).shape}, {x}});
}

Value Graph::dequantize(Value x, Value scale, Value zero, int axis, DType dtype) {
  const Check check("Graph.dequantize");
  const Type& codes = type_of(check, *body_, "x", x);
  check.floating("dtype", dtype);
  Node node{.op = Op::kDequantize,
            .type = {dtype, codes.shape},
            .operands = {x},
            .axis = axis_of(check, codes, axis)};
  const auto add_operand = [&](std::string_view name, Value value) {
    const Type& type = type_of(check, *body_, name, value);
    if (!type.shape.empty() && type.shape != Shape{codes.shape[node.axis]}) {
      check.fail(name, " is ", type, ", expected no axes or [", codes.shape[node.axis], "]");
    }
    node.operands.push_back(value);
  };
  add_operand("scale", scale);
  check.floating("scale", (*body_)[scale].type.dtype);
  if (zero != kNoValue) add_operand("zero", zero);
  return append(*body_, std::move(node));
}

Value Graph::rms_norm(Value x, Value weight, float eps) {
  const Check check("Graph.rms_norm");
  const Type& type = type_of(check, *body_, "x", x);
  const Type& weights = type_of(check, *body_, "weight", weight);
  check.floating("x", type.dtype);
  check.floating("weight", weights.dtype);
  if (type.shape.empty() || weights.shape != Shape{type.shape.back()}) {
    check.fail("x is ", type, " and weight is ", weights, ", expected [..., K] and [K]");
  }
  if (!std::isfinite(eps) || eps < 0) {
    check.fail("eps is ", eps, ", expected a finite number from 0 up");
  }
  return append(*body_, {.op = Op::kRmsNorm, .type = type, .operands = {x, weight}, .eps = eps});
}

Value Graph::opaque(std::string name, std::vector<Value> operands, Type type,
                    OpaqueFunction function, bool has_effects) {
  const Check check("Graph.opaque");
  check_type(check, type);
  for (const Value operand : operands) type_of(check, *body_, "an operand", operand);
  return append(*body_, {.op = Op::kOpaque,
                         .type = std::move(type),
                         .operands = std::move(operands),
                         .name = std::move(name),
                         .function = std::move(function),
                         .has_effects = has_effects});
}

void Graph::output(Value value) {
  type_of(Check("Graph.output"), *body_, "value", value);
  body_->outputs.push_back(value);
}

const Type& Graph::type(Value value) const {
  return type_of(Check("Graph.type"), *body_, "value", value);
}

}  // namespace linfuse::graph
