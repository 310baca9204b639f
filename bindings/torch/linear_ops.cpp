// The ops that run or explain a layer. python/linfuse/ops.py is their public face.
#include <torch/csrc/stable/library.h>

#include <string>

#include "convert.h"
#include "spec.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;
using Stack = std::span<const StableIValue>;

template <class T>
std::optional<T> optional_at(Stack stack, std::size_t index) {
  return index < stack.size() ? to<std::optional<T>>(stack[index]) : std::nullopt;
}

// PyTorch takes a microsecond to pass on a list, so a weight's first two arrays come on their own.
// Even a default takes a tenth of that, so `linear.lean` has only the operands of the usual call.
// Inductor passes a default by its name, and has an argument of its own called `kernel`.
#define LINFUSE_LEAN_OPERANDS                                                           \
  "Tensor x, str spec, Tensor weight, Tensor? weight_second=None, Tensor? table=None, " \
  "Tensor? adapter_ids=None"
#define LINFUSE_LAYER_OPERANDS                                                    \
  LINFUSE_LEAN_OPERANDS                                                           \
  ", Tensor? bias=None, Tensor? residual=None, Tensor[]? weight_rest=None, str? " \
  "kernel_name=None, "                                                            \
  "ScalarType? out_dtype=None"

/// Takes either list of operands over from an op's stack.
struct LayerOperands {
  explicit LayerOperands(Stack stack)
      : x(to<Tensor>(stack[0])),
        table(to<Optional>(stack[4])),
        ids(to<Optional>(stack[5])),
        bias(optional_at<Tensor>(stack, 6)),
        residual(optional_at<Tensor>(stack, 7)),
        weight(weight_arrays(stack)),
        kernel(optional_at<std::string>(stack, 9)),
        spec(to<StringHandle>(stack[1])),
        out_dtype(optional_at<ScalarType>(stack, 10)) {}

  static std::vector<Tensor> weight_arrays(Stack stack) {
    std::vector<Tensor> arrays;
    arrays.reserve(WeightView::kMaxParts);
    arrays.push_back(to<Tensor>(stack[2]));
    if (auto second = to<Optional>(stack[3])) arrays.push_back(std::move(*second));
    if (const auto others = optional_at<std::vector<Tensor>>(stack, 8)) {
      arrays.insert(arrays.end(), others->begin(), others->end());
    }
    return arrays;
  }

  Tensor x;
  Optional table;
  Optional ids;
  Optional bias;
  Optional residual;
  std::vector<Tensor> weight;
  KernelName kernel;
  // The two that can throw come last, so that the tensors are freed.
  Spec spec;  ///< the weight's, the activation, then any pool's
  std::optional<ScalarType> out_dtype;
};

/// Everything of a LinearArgs but `out`.
LinearArgs linear_args(Arguments& arguments, LayerOperands& given) {
  return {.x = arguments.row_major("x", given.x),
          .weight = arguments.weight(given.weight, given.spec.take(kWeightSpecSize)),
          .bias = arguments.row_major("bias", given.bias),
          .activation = static_cast<Activation>(given.spec.take(1)[0]),
          .adapters = given.table ? std::optional(arguments.pool(*given.table,
                                                                 given.spec.take(kPoolSpecSize)))
                                  : std::nullopt,
          .adapter_ids = given.ids ? std::optional(arguments.ids(*given.ids)) : std::nullopt,
          .residual = arguments.row_major("residual", given.residual),
          .kernel = forced_kernel(given.kernel)};
}

Tensor add_output(const Arguments& arguments, LinearArgs& args,
                  std::optional<ScalarType> out_dtype) {
  const std::int64_t columns = args.weight.rows() / (args.weight.gate == Gate::kNone ? 1 : 2);
  const DType dtype = out_dtype ? arguments.dtype("out_dtype", *out_dtype) : args.x.dtype;
  Tensor out = empty_with_columns(args.x, columns, dtype);
  args.out = arguments.view("out", out);
  return out;
}

void linear_op(StableIValue* stack, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  LayerOperands given({stack, inputs});
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, given);
  const Tensor out = add_output(arguments, args, given.out_dtype);
  run(Plan(args), args.x.device);
  stack[0] = from(out);
}

void linear_out_op(StableIValue* stack, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  const auto out = to<Tensor>(stack[0]);
  LayerOperands given({stack + 1, inputs - 1});
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, given);
  const Output output(arguments, "out", out);
  args.out = output.view();
  run(Plan(args), args.x.device);
  output.write_back();
}

/// Plain weights, and one adapter for all tokens. `a`, `b` and `scales` have an entry for each part
/// of the weight that `adapted` lists.
Tensor adapted_linear_op(const Tensor& x, const std::vector<Tensor>& weight,
                         const Ints& weight_spec, const Optional& bias, std::int64_t activation,
                         const Ints& adapted, const std::vector<Tensor>& a,
                         const std::vector<Tensor>& b, const std::vector<double>& scales,
                         const Optional& residual, ScalarType out_dtype) {
  Arguments arguments("linear");
  AdaptedLinearArgs args{{.x = arguments.row_major("x", x),
                          .weight = arguments.weight(weight, weight_spec),
                          .bias = arguments.row_major("bias", bias),
                          .activation = static_cast<Activation>(activation),
                          .residual = arguments.row_major("residual", residual)}};
  for (const TensorView& part : std::span(args.layer.weight.parts).first(weight.size())) {
    args.slices.push_back({part.sizes[0]});
  }
  for (std::size_t index = 0; index < adapted.size(); ++index) {
    args.slices.at(adapted[index]).factors = {arguments.view("a", a.at(index)),
                                              arguments.view("b", b.at(index)),
                                              static_cast<float>(scales.at(index))};
  }
  Tensor out = add_output(arguments, args.layer, out_dtype);
  run(Plan(args), args.layer.x.device);
  return out;
}

void add_lora_op(const Tensor& y, const Tensor& x, const Tensor& table, StringHandle pool,
                 const Tensor& ids, const KernelName& kernel) {
  Spec spec(pool);
  Arguments arguments("add_lora");
  const Output output(arguments, "y", y);
  const AddLoraArgs args{.y = output.view(),
                         .x = arguments.row_major("x", x),
                         .adapters = arguments.pool(table, spec.take(kPoolSpecSize)),
                         .adapter_ids = arguments.ids(ids),
                         .kernel = forced_kernel(kernel)};
  run(Plan(args), args.x.device);
  output.write_back();
}

void add_embedding_lora_op(const Tensor& y, const Tensor& tokens, const Tensor& table,
                           StringHandle pool, const Tensor& ids) {
  Spec spec(pool);
  Arguments arguments("add_embedding_lora");
  const Output output(arguments, "y", y);
  const EmbeddingLoraArgs args{.y = output.view(),
                               .tokens = arguments.ids(tokens, "tokens"),
                               .adapters = arguments.pool(table, spec.take(kPoolSpecSize)),
                               .adapter_ids = arguments.ids(ids)};
  add_lora(args, current_stream(args.y.device));
  output.write_back();
}

/// The kernel, its tiling and its scratch bytes, then a name and a reason for each other kernel.
void explain_op(StableIValue* stack, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  const auto out = to<Tensor>(stack[0]);
  LayerOperands given({stack + 1, inputs - 1});
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, given);
  args.out = arguments.row_major("out", out);
  const Explanation explanation = explain(args);
  std::vector<std::string> fields{explanation.kernel, explanation.tiling,
                                  std::to_string(explanation.scratch_bytes)};
  for (const auto& [name, reason] : explanation.rejected) {
    fields.insert(fields.end(), {name, reason});
  }
  stack[0] = from(fields);
}

std::vector<std::string> kernel_names_op() {
  const std::vector<std::string_view> names = kernel_names();
  return {names.begin(), names.end()};
}

/// Names and values, alternating.
std::vector<std::string> build_info_op() {
  std::vector<std::string> fields;
  for (const auto& [name, value] : build_info()) fields.insert(fields.end(), {name, value});
  return fields;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("linear(" LINFUSE_LAYER_OPERANDS ") -> Tensor");
  m.def("linear.lean(" LINFUSE_LEAN_OPERANDS ") -> Tensor");
  m.def("linear_out(Tensor(a!) out, " LINFUSE_LAYER_OPERANDS ") -> ()");
  m.def("explain(Tensor out, " LINFUSE_LAYER_OPERANDS ") -> str[]");
  m.def(
      "add_lora(Tensor(a!) y, Tensor x, Tensor table, str pool_spec, Tensor adapter_ids, "
      "str? kernel) -> ()");
  m.def(
      "add_embedding_lora(Tensor(a!) y, Tensor tokens, Tensor table, str pool_spec, "
      "Tensor adapter_ids) -> ()");
  m.def(
      "adapted_linear(Tensor x, Tensor[] weight, int[] weight_spec, Tensor? bias, int activation, "
      "int[] adapted, Tensor[] a, Tensor[] b, float[] scales, Tensor? residual, "
      "ScalarType out_dtype) -> Tensor");
  m.def("kernel_names() -> str[]");
  m.def("build_info() -> str[]");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("linear", &linear_op);
  m.impl("linear.lean", &linear_op);
  m.impl("linear_out", &linear_out_op);
  m.impl("explain", &explain_op);
  m.impl("adapted_linear", TORCH_BOX(&adapted_linear_op));
  m.impl("add_lora", TORCH_BOX(&add_lora_op));
  m.impl("add_embedding_lora", TORCH_BOX(&add_embedding_lora_op));
  m.impl("kernel_names", TORCH_BOX(&kernel_names_op));
  m.impl("build_info", TORCH_BOX(&build_info_op));
}

}  // namespace linfuse::binding
