// The ops that run or explain a layer. python/linfuse/_ops.py is their public face.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <bit>
#include <string>

#include "errors.h"
#include "operands.h"
#include "spec.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

// Inductor has an argument of its own called `kernel`.
#define LINFUSE_LAYER_SCHEMA                                                           \
  "Tensor x, " LINFUSE_WEIGHT_SCHEMA                                                   \
  ", Tensor? bias, int activation, Tensor? residual, " LINFUSE_POOL_SCHEMA             \
  ", Tensor? adapter_ids, Tensor? norm_weight, float norm_eps, bool batch_invariant, " \
  "str? kernel_name, ScalarType? out_dtype"
// `norm_sum` alone is the residual too.
#define LINFUSE_WRITING_SCHEMA "Tensor(a!) out, Tensor(b!)? norm_sum, Tensor? norm_residual, "

// PyTorch takes 0.1 µs to pass on each operand, and 1 µs for a list. So the usual eager call has a
// private op with few, which tracing never sees. `spec` has the scheme, the activation and any
// pool. It may end with `batch_invariant` and the bits of the norm's eps.
#define LINFUSE_LEAN_SCHEMA                                                              \
  "Tensor x, str spec, Tensor weight, Tensor? scales=None, Tensor? table=None, Tensor? " \
  "adapter_ids=None"
#define LINFUSE_EAGER_SCHEMA                                                              \
  LINFUSE_LEAN_SCHEMA                                                                     \
  ", Tensor? bias=None, Tensor? residual=None, Tensor? zeros=None, Tensor? places=None, " \
  "Tensor? norm_weight=None, Tensor? global_scales=None"

std::optional<InputNorm> norm_of(Arguments& arguments, const Optional& weight, double eps) {
  if (!weight) return std::nullopt;
  return InputNorm{arguments.row_major("norm_weight", *weight), static_cast<float>(eps)};
}

struct LayerOperands {
  Tensor x;
  WeightOperands weight;
  Optional bias;
  std::int64_t activation = 0;
  Optional residual;
  PoolOperands pool;
  Optional ids;
  Optional norm_weight;
  double norm_eps = 0;
  bool batch_invariant = false;
  KernelName kernel;
  std::optional<ScalarType> out_dtype;

  static LayerOperands take(Stack& stack) {
    return {stack.take<Tensor>(),     WeightOperands::take(stack),
            stack.take<Optional>(),   stack.take<std::int64_t>(),
            stack.take<Optional>(),   PoolOperands::take(stack),
            stack.take<Optional>(),   stack.take<Optional>(),
            stack.take<double>(),     stack.take<bool>(),
            stack.take<KernelName>(), stack.take<std::optional<ScalarType>>()};
  }

  static LayerOperands take_eager(Stack& stack) {
    LayerOperands given{stack.take<Tensor>()};
    auto* const text = stack.take<StringHandle>();
    given.weight.matrices.push_back(stack.take<Tensor>());
    for (Optional* operand : {&given.weight.scales, &given.pool.table, &given.ids, &given.bias,
                              &given.residual, &given.weight.zeros, &given.weight.places,
                              &given.norm_weight, &given.weight.global_scales}) {
      *operand = stack.take_if_any();
    }
    Spec spec(text);
    given.weight.scheme = Scheme::of(spec.take(Scheme::kFields));
    given.activation = spec.take(1)[0];
    if (given.pool.table)
      std::ranges::copy(spec.take(PoolOperands::kFields), given.pool.fields.begin());
    if (!spec.empty()) {
      given.batch_invariant = spec.take(1)[0] != 0;
      given.norm_eps = std::bit_cast<double>(spec.take(1)[0]);
    }
    return given;
  }

  /// Everything but `out`.
  [[nodiscard]] LinearArgs args(Arguments& arguments) const {
    return {.x = arguments.row_major("x", x),
            .weight = weight.view(arguments),
            .bias = arguments.row_major("bias", bias),
            .activation = static_cast<Activation>(activation),
            .adapters = pool.view(arguments),
            .adapter_ids = ids ? std::optional(arguments.ids(*ids)) : std::nullopt,
            .residual = arguments.row_major("residual", residual),
            .kernel = forced_kernel(kernel),
            .norm = norm_of(arguments, norm_weight, norm_eps),
            .batch_invariant = batch_invariant};
  }
};

/// A call that writes into the caller's tensors.
class WritingCall {
 public:
  explicit WritingCall(Stack& stack)
      : given_out_(stack.take<Tensor>()),
        given_sum_(stack.take<Optional>()),
        norm_residual_(stack.take<Optional>()),
        given_(LayerOperands::take(stack)),
        args_(given_.args(arguments_)),
        out_(arguments_, "out", given_out_) {
    args_.out = out_.view();
    if (!given_sum_) return;
    if (!args_.norm)
      throw InvalidArgument("linear: got norm_residual, expected norm_weight with it");
    sum_.emplace(arguments_, norm_residual_ ? "norm_sum" : "norm_residual", *given_sum_);
    args_.norm->residual =
        norm_residual_ ? arguments_.row_major("norm_residual", *norm_residual_) : sum_->view();
    if (norm_residual_) args_.norm->sum = sum_->view();
  }

  [[nodiscard]] const LinearArgs& args() const { return args_; }

  void write_back() const {
    out_.write_back();
    if (sum_) sum_->write_back();
  }

 private:
  Tensor given_out_;
  Optional given_sum_;
  Optional norm_residual_;
  LayerOperands given_;
  Arguments arguments_{"linear"};
  LinearArgs args_;
  Output out_;
  std::optional<Output> sum_;
};

Tensor add_output(const Arguments& arguments, LinearArgs& args,
                  std::optional<ScalarType> out_dtype) {
  const std::int64_t columns = args.weight.rows() / (args.weight.gate == Gate::kNone ? 1 : 2);
  const DType dtype = out_dtype ? arguments.dtype("out_dtype", *out_dtype) : args.x.dtype;
  Tensor out = empty_with_columns(args.x, columns, dtype);
  args.out = arguments.view("out", out);
  return out;
}

template <LayerOperands (*kTake)(Stack&)>
void linear_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const LayerOperands given = kTake(stack);
  Arguments arguments("linear");
  LinearArgs args = given.args(arguments);
  const Tensor out = add_output(arguments, args, given.out_dtype);
  run(Plan(args), args.x.device);
  stack.give(out);
}

void linear_out_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const WritingCall call(stack);
  run(Plan(call.args()), call.args().x.device);
  call.write_back();
}

/// Plain weights, and one adapter for all tokens. `a`, `b` and `scales` have an entry for each part
/// of the weight that `adapted` lists.
Tensor adapted_linear_op(const Tensor& x, const std::vector<Tensor>& weight, std::int64_t gate,
                         const Optional& bias, std::int64_t activation, const Ints& adapted,
                         const std::vector<Tensor>& a, const std::vector<Tensor>& b,
                         const std::vector<double>& scales, const Optional& residual,
                         const Optional& norm_weight, double norm_eps, ScalarType out_dtype) {
  Arguments arguments("linear");
  const WeightOperands parts{.matrices = weight, .scheme = {.gate = static_cast<Gate>(gate)}};
  AdaptedLinearArgs args{{.x = arguments.row_major("x", x),
                          .weight = parts.view(arguments),
                          .bias = arguments.row_major("bias", bias),
                          .activation = static_cast<Activation>(activation),
                          .residual = arguments.row_major("residual", residual),
                          .norm = norm_of(arguments, norm_weight, norm_eps)}};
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

#define LINFUSE_ADD_SCHEMA(input) \
  "(Tensor(a!) y, Tensor " input ", " LINFUSE_POOL_SCHEMA ", Tensor adapter_ids"

struct AddOperands {
  Tensor y;
  Tensor input;
  PoolOperands pool;
  Tensor ids;

  static AddOperands take(Stack& stack) {
    return {stack.take<Tensor>(), stack.take<Tensor>(), PoolOperands::take(stack),
            stack.take<Tensor>()};
  }
};

void add_lora_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const AddOperands given = AddOperands::take(stack);
  const auto kernel = stack.take<KernelName>();
  Arguments arguments("add_lora");
  const Output output(arguments, "y", given.y);
  const AddLoraArgs args{.y = output.view(),
                         .x = arguments.row_major("x", given.input),
                         .adapters = given.pool.view(arguments).value_or(PoolView{}),
                         .adapter_ids = arguments.ids(given.ids),
                         .kernel = forced_kernel(kernel)};
  run(Plan(args), args.x.device);
  output.write_back();
}

void add_embedding_lora_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const AddOperands given = AddOperands::take(stack);
  Arguments arguments("add_embedding_lora");
  const Output output(arguments, "y", given.y);
  const EmbeddingLoraArgs args{.tokens = arguments.ids(given.input, "tokens"),
                               .adapters = given.pool.view(arguments).value_or(PoolView{}),
                               .adapter_ids = arguments.ids(given.ids),
                               .y = output.view()};
  run(Plan(args), args.y.device);
  output.write_back();
}

void explain_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  stack.give(fields_of(explain(WritingCall(stack).args())));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("linear(" LINFUSE_LAYER_SCHEMA ") -> Tensor");
  m.def("linear_out(" LINFUSE_WRITING_SCHEMA LINFUSE_LAYER_SCHEMA ") -> ()");
  m.def("explain(Tensor out, Tensor? norm_sum, Tensor? norm_residual, " LINFUSE_LAYER_SCHEMA
        ") -> str[]");
  m.def("_eager_linear(" LINFUSE_EAGER_SCHEMA ") -> Tensor");
  m.def("_eager_linear.lean(" LINFUSE_LEAN_SCHEMA ") -> Tensor");
  m.def("add_lora" LINFUSE_ADD_SCHEMA("x") ", str? kernel_name) -> ()");
  m.def("add_embedding_lora" LINFUSE_ADD_SCHEMA("tokens") ") -> ()");
  m.def(
      "adapted_linear(Tensor x, Tensor[] weight, int gate, Tensor? bias, int activation, "
      "int[] adapted, Tensor[] a, Tensor[] b, float[] scales, Tensor? residual, "
      "Tensor? norm_weight, float norm_eps, ScalarType out_dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("linear", &tagged<&linear_op<&LayerOperands::take>>);
  m.impl("linear_out", &tagged<&linear_out_op>);
  m.impl("explain", &tagged<&explain_op>);
  m.impl("_eager_linear", &tagged<&linear_op<&LayerOperands::take_eager>>);
  m.impl("_eager_linear.lean", &tagged<&linear_op<&LayerOperands::take_eager>>);
  m.impl("add_lora", &tagged<&add_lora_op>);
  m.impl("add_embedding_lora", &tagged<&add_embedding_lora_op>);
  m.impl("adapted_linear", LINFUSE_BOX(&adapted_linear_op));
}

}  // namespace linfuse::binding
