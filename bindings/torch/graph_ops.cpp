// The ops that build a graph. python/linfuse/graph is their public face.
#include <torch/csrc/stable/library.h>

#include <array>
#include <string>

#include "convert.h"
#include "errors.h"
#include "handles.h"

namespace linfuse::binding {
namespace {

using graph::Graph;
using graph::Value;
using Graphs = Handles<Graph>;
using Strings = std::vector<std::string>;

/// An axis is its symbol, or if that is empty its size.
graph::Type type_of(const Arguments& arguments, ScalarType dtype, const Ints& sizes,
                    const Strings& symbols) {
  graph::Type type{arguments.dtype("dtype", dtype)};
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    type.shape.push_back(symbols.at(axis).empty() ? graph::Axis(sizes[axis])
                                                  : graph::Axis(symbols[axis]));
  }
  return type;
}

/// Calls back into Python, which keeps the functions and any exception that one raises.
void run_opaque(std::int64_t function, std::span<const TensorView> operands,
                const TensorView& out) {
  using torch::stable::detail::from;
  std::vector<Tensor> tensors;
  for (const TensorView& operand : operands) tensors.push_back(borrow(operand));
  std::array<StableIValue, 3> stack{from(function), from(tensors), from(borrow(out))};
  if (torch_call_dispatcher("linfuse::run_opaque", "", stack.data(), TORCH_ABI_VERSION) !=
          AOTI_TORCH_SUCCESS ||
      !torch::stable::detail::to<bool>(stack[0])) {
    throw std::runtime_error("an opaque node failed");
  }
}

std::int64_t create_op() { return Graphs::add(std::make_shared<Graph>()); }

void destroy_op(std::int64_t graph) { Graphs::remove(graph); }

std::int64_t input_op(std::int64_t graph, const std::string& name, ScalarType dtype,
                      const Ints& sizes, const Strings& symbols) {
  return Graphs::find(graph)->input(name, type_of(Arguments("Graph.input"), dtype, sizes, symbols));
}

std::int64_t constant_op(std::int64_t graph, const Tensor& data) {
  return Graphs::find(graph)->constant(Arguments("Graph.constant").view("data", data),
                                       std::make_shared<Tensor>(data));
}

std::int64_t scalar_op(std::int64_t graph, double value) {
  return Graphs::find(graph)->scalar(static_cast<float>(value));
}

/// `numbers` are the method's values and then its other integers.
std::int64_t apply_op(std::int64_t handle, const std::string& method, const Ints& numbers,
                      std::optional<ScalarType> scalar_type) {
  const std::shared_ptr<Graph> graph = Graphs::find(handle);
  const std::string operation = "Graph." + method;
  const auto at = [&](std::size_t index) {
    return static_cast<int>(std::clamp<std::int64_t>(numbers.at(index), INT32_MIN, INT32_MAX));
  };
  const std::optional<DType> dtype =
      scalar_type ? std::optional(Arguments(operation).dtype("dtype", *scalar_type)) : std::nullopt;
  if (method == "matmul") return graph->matmul(at(0), at(1), dtype);
  if (method == "transpose") return graph->transpose(at(0), at(1), at(2));
  if (method == "add") return graph->add(at(0), at(1));
  if (method == "multiply") return graph->multiply(at(0), at(1));
  if (method == "activation") return graph->activation(at(0), static_cast<Activation>(at(1)));
  if (method == "cast" && dtype) return graph->cast(at(0), *dtype);
  if (method == "dequantize" && dtype) return graph->dequantize(at(0), at(1), at(2), at(3), *dtype);
  Arguments(operation).fail("dtype", "is None, expected a torch.dtype");
}

std::int64_t rms_norm_op(std::int64_t graph, std::int64_t x, std::int64_t weight, double eps) {
  return Graphs::find(graph)->rms_norm(static_cast<Value>(x), static_cast<Value>(weight),
                                       static_cast<float>(eps));
}

/// A negative `function` stands for none.
std::int64_t opaque_op(std::int64_t graph, const std::string& name, const Ints& operands,
                       ScalarType dtype, const Ints& sizes, const Strings& symbols,
                       std::int64_t function, bool has_effects) {
  const graph::OpaqueFunction call = [function](auto views, const TensorView& out, Stream) {
    run_opaque(function, views, out);
  };
  return Graphs::find(graph)->opaque(name, {operands.begin(), operands.end()},
                                     type_of(Arguments("Graph.opaque"), dtype, sizes, symbols),
                                     function < 0 ? nullptr : call, has_effects);
}

void output_op(std::int64_t graph, std::int64_t value) {
  Graphs::find(graph)->output(static_cast<Value>(value));
}

std::tuple<std::int64_t, Ints, Strings> type_op(std::int64_t handle, std::int64_t value) {
  const graph::Type type = Graphs::find(handle)->type(static_cast<Value>(value));
  Ints sizes;
  Strings symbols;
  for (const graph::Axis& axis : type.shape) {
    sizes.push_back(axis.size);
    symbols.push_back(axis.symbol);
  }
  return {static_cast<std::int64_t>(type.dtype), sizes, symbols};
}

std::string text_op(std::int64_t handle, bool graphviz) {
  const std::shared_ptr<Graph> graph = Graphs::find(handle);
  return graphviz ? graph->graphviz() : graph->text();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("graph_create() -> int");
  m.def("graph_destroy(int graph) -> ()");
  m.def("graph_input(int graph, str name, ScalarType dtype, int[] sizes, str[] symbols) -> int");
  m.def("graph_constant(int graph, Tensor data) -> int");
  m.def("graph_scalar(int graph, float value) -> int");
  m.def("graph_apply(int graph, str method, int[] numbers, ScalarType? dtype) -> int");
  m.def(
      "graph_opaque(int graph, str name, int[] operands, ScalarType dtype, int[] sizes, "
      "str[] symbols, int function, bool has_effects) -> int");
  m.def("graph_rms_norm(int graph, int x, int weight, float eps) -> int");
  m.def("graph_output(int graph, int value) -> ()");
  m.def("graph_type(int graph, int value) -> (int, int[], str[])");
  m.def("graph_text(int graph, bool graphviz) -> str");
  m.def("run_opaque(int function, Tensor[] operands, Tensor(a!) out) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("graph_create", LINFUSE_BOX(&create_op));
  m.impl("graph_destroy", LINFUSE_BOX(&destroy_op));
  m.impl("graph_input", LINFUSE_BOX(&input_op));
  m.impl("graph_constant", LINFUSE_BOX(&constant_op));
  m.impl("graph_scalar", LINFUSE_BOX(&scalar_op));
  m.impl("graph_apply", LINFUSE_BOX(&apply_op));
  m.impl("graph_opaque", LINFUSE_BOX(&opaque_op));
  m.impl("graph_rms_norm", LINFUSE_BOX(&rms_norm_op));
  m.impl("graph_output", LINFUSE_BOX(&output_op));
  m.impl("graph_type", LINFUSE_BOX(&type_op));
  m.impl("graph_text", LINFUSE_BOX(&text_op));
}

}  // namespace linfuse::binding
