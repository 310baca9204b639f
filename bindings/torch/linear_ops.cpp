// The ops that run or explain a layer. python/linfuse/ops.py is their public face.
#include <torch/csrc/stable/library.h>

#include <string>

#include "convert.h"

namespace linfuse::binding {
namespace {

/// Everything of a LinearArgs but `out`.
LinearArgs linear_args(Arguments& arguments, const Tensor& x, const std::vector<Tensor>& weight,
                       const Ints& weight_spec, const Optional& bias, std::int64_t activation,
                       const Optional& table, const Ints& pool, const Optional& ids,
                       const Optional& residual, const KernelName& kernel) {
  return {.x = arguments.row_major("x", x),
          .weight = arguments.weight(weight, weight_spec),
          .bias = arguments.row_major("bias", bias),
          .activation = static_cast<Activation>(activation),
          .adapters = table ? std::optional(arguments.pool(*table, pool)) : std::nullopt,
          .adapter_ids = ids ? std::optional(arguments.ids(*ids)) : std::nullopt,
          .residual = arguments.row_major("residual", residual),
          .kernel = forced_kernel(kernel)};
}

Tensor add_output(const Arguments& arguments, LinearArgs& args,
                  std::optional<ScalarType> out_dtype) {
  const std::int64_t columns = args.weight.rows() / (args.weight.gate == Gate::kNone ? 1 : 2);
  const DType dtype = out_dtype ? arguments.dtype("out_dtype", *out_dtype) : args.x.dtype;
  Tensor out = empty_with_columns(args.x, columns, dtype);
  args.out = arguments.view("out", out);
  return out;
}

Tensor linear_op(const Tensor& x, const std::vector<Tensor>& weight, const Ints& weight_spec,
                 const Optional& bias, std::int64_t activation, const Optional& table,
                 const Ints& pool, const Optional& ids, const Optional& residual,
                 const KernelName& kernel, std::optional<ScalarType> out_dtype) {
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, x, weight, weight_spec, bias, activation, table, pool,
                                ids, residual, kernel);
  Tensor out = add_output(arguments, args, out_dtype);
  run(Plan(args), args.x.device);
  return out;
}

void linear_out_op(const Tensor& x, const std::vector<Tensor>& weight, const Ints& weight_spec,
                   const Optional& bias, std::int64_t activation, const Optional& table,
                   const Ints& pool, const Optional& ids, const Optional& residual,
                   const KernelName& kernel, const Tensor& out) {
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, x, weight, weight_spec, bias, activation, table, pool,
                                ids, residual, kernel);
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
  AdaptedLinearArgs args{
      linear_args(arguments, x, weight, weight_spec, bias, activation, {}, {}, {}, residual, {})};
  for (const TensorView& part : std::span(args.layer.weight.parts).first(weight.size())) {
    args.slices.push_back({part.sizes[0]});
  }
  for (std::size_t index = 0; index < adapted.size(); ++index) {
    args.slices.at(adapted[index]).factors = {arguments.view("a", a.at(index)),
                                              arguments.view("b", b.at(index)),
                                              static_cast<float>(scales.at(index))};
  }
  Tensor out = add_output(arguments, args.layer, out_dtype);
  with_scratch(scratch_bytes(args), args.layer.x.device,
               [&](Scratch scratch, Stream stream) { linear(args, scratch, stream); });
  return out;
}

void add_lora_op(const Tensor& y, const Tensor& x, const Tensor& table, const Ints& pool,
                 const Tensor& ids, const KernelName& kernel) {
  Arguments arguments("add_lora");
  const Output output(arguments, "y", y);
  const AddLoraArgs args{.y = output.view(),
                         .x = arguments.row_major("x", x),
                         .adapters = arguments.pool(table, pool),
                         .adapter_ids = arguments.ids(ids),
                         .kernel = forced_kernel(kernel)};
  run(Plan(args), args.x.device);
  output.write_back();
}

/// The kernel, its tiling and its scratch bytes, then a name and a reason for each other kernel.
std::vector<std::string> explain_op(const Tensor& x, const std::vector<Tensor>& weight,
                                    const Ints& weight_spec, const Optional& bias,
                                    std::int64_t activation, const Optional& table,
                                    const Ints& pool, const Optional& ids, const Optional& residual,
                                    const KernelName& kernel, const Tensor& out) {
  Arguments arguments("linear");
  LinearArgs args = linear_args(arguments, x, weight, weight_spec, bias, activation, table, pool,
                                ids, residual, kernel);
  args.out = arguments.row_major("out", out);
  const Explanation explanation = explain(args);
  std::vector<std::string> fields{explanation.kernel, explanation.tiling,
                                  std::to_string(explanation.scratch_bytes)};
  for (const auto& [name, reason] : explanation.rejected) {
    fields.insert(fields.end(), {name, reason});
  }
  return fields;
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

#define LINFUSE_LAYER_ARGUMENTS                                                                 \
  "Tensor x, Tensor[] weight, int[] weight_spec, Tensor? bias, int activation, Tensor? table, " \
  "int[] pool_spec, Tensor? adapter_ids, Tensor? residual, str? kernel"

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("linear(" LINFUSE_LAYER_ARGUMENTS ", ScalarType? out_dtype) -> Tensor");
  m.def("linear_out(" LINFUSE_LAYER_ARGUMENTS ", Tensor(a!) out) -> ()");
  m.def("explain(" LINFUSE_LAYER_ARGUMENTS ", Tensor out) -> str[]");
  m.def(
      "add_lora(Tensor(a!) y, Tensor x, Tensor table, int[] pool_spec, Tensor adapter_ids, "
      "str? kernel) -> ()");
  m.def(
      "adapted_linear(Tensor x, Tensor[] weight, int[] weight_spec, Tensor? bias, int activation, "
      "int[] adapted, Tensor[] a, Tensor[] b, float[] scales, Tensor? residual, "
      "ScalarType out_dtype) -> Tensor");
  m.def("kernel_names() -> str[]");
  m.def("build_info() -> str[]");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("linear_out", TORCH_BOX(&linear_out_op));
  m.impl("explain", TORCH_BOX(&explain_op));
  m.impl("adapted_linear", TORCH_BOX(&adapted_linear_op));
  m.impl("add_lora", TORCH_BOX(&add_lora_op));
  m.impl("kernel_names", TORCH_BOX(&kernel_names_op));
  m.impl("build_info", TORCH_BOX(&build_info_op));
}

}  // namespace linfuse::binding
