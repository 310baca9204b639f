// The ops behind python/linfuse/_moe.py.
#include <torch/csrc/stable/library.h>

#include "errors.h"
#include "operands.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

#define LINFUSE_EXPERTS_SCHEMA(p) \
  LINFUSE_WEIGHT_SCHEMA_OF(p) ", Tensor? " p "bias, " LINFUSE_POOL_SCHEMA_OF(p) ", "
// clang-format off
#define LINFUSE_MOE_SCHEMA                                                                  \
  "(Tensor x, " LINFUSE_EXPERTS_SCHEMA("down_") LINFUSE_EXPERTS_SCHEMA("gate_up_")          \
  "Tensor expert_ids, Tensor expert_weights, Tensor? adapter_ids, int activation, "         \
  "float? swiglu_limit, float swiglu_alpha, float swiglu_beta, bool batch_invariant, "      \
  "str? kernel_name, ScalarType? out_dtype)"
// clang-format on

struct ExpertOperands {
  WeightOperands weight;
  Optional bias;
  PoolOperands pool;

  static ExpertOperands take(Stack& stack) {
    return {WeightOperands::take(stack), stack.take<Optional>(), PoolOperands::take(stack)};
  }

  [[nodiscard]] ExpertLayer view(Arguments& arguments, std::string_view name,
                                 std::string_view bias_name) const {
    return {weight.view(arguments, name), arguments.row_major(bias_name, bias),
            pool.view(arguments)};
  }
};

/// Its members are the op's operands, in order.
class MoeCall {
 public:
  explicit MoeCall(Stack& stack)
      : x_(stack.take<Tensor>()),
        down_(ExpertOperands::take(stack)),
        gate_up_(ExpertOperands::take(stack)),
        expert_ids_(stack.take<Tensor>()),
        expert_weights_(stack.take<Tensor>()),
        adapter_ids_(stack.take<Optional>()),
        activation_(static_cast<Activation>(stack.take<std::int64_t>())),
        swiglu_{static_cast<float>(stack.take<std::optional<double>>().value_or(Swiglu{}.limit)),
                static_cast<float>(stack.take<double>()), static_cast<float>(stack.take<double>())},
        batch_invariant_(stack.take<bool>()),
        kernel_(stack.take<KernelName>()),
        out_dtype_(stack.take<std::optional<ScalarType>>()) {}

  Plan plan() {
    MoeArgs args{.x = arguments_.row_major("x", x_),
                 .gate_up = gate_up_.view(arguments_, "gate_up", "gate_up_bias"),
                 .down = down_.view(arguments_, "down", "down_bias"),
                 .expert_ids = arguments_.row_major("expert_ids", expert_ids_),
                 .expert_weights = arguments_.row_major("expert_weights", expert_weights_),
                 .activation = activation_,
                 .swiglu = swiglu_,
                 .kernel = forced_kernel(kernel_),
                 .batch_invariant = batch_invariant_};
    if (adapter_ids_) args.adapter_ids = arguments_.ids(*adapter_ids_);
    const DType dtype = out_dtype_ ? arguments_.dtype("out_dtype", *out_dtype_) : args.x.dtype;
    out_ = empty_with_columns(args.x, args.down.weight.rows(), dtype);
    args.out = arguments_.view("out", out_);
    return Plan(args);
  }

  [[nodiscard]] const Tensor& out() const { return out_; }

 private:
  Tensor x_;
  ExpertOperands down_;
  ExpertOperands gate_up_;
  Tensor expert_ids_;
  Tensor expert_weights_;
  Optional adapter_ids_;
  Activation activation_;
  Swiglu swiglu_;
  bool batch_invariant_;
  KernelName kernel_;
  std::optional<ScalarType> out_dtype_;
  Arguments arguments_{"moe"};
  Tensor out_;
};

void moe_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  MoeCall call(stack);
  const Plan plan = call.plan();
  run(plan, device_of(call.out()));
  stack.give(call.out());
}

void explain_moe_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  stack.give(fields_of(MoeCall(stack).plan().explain()));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("moe" LINFUSE_MOE_SCHEMA " -> Tensor");
  m.def("explain_moe" LINFUSE_MOE_SCHEMA " -> str[]");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("moe", &tagged<&moe_op>);
  m.impl("explain_moe", &tagged<&explain_moe_op>);
}

}  // namespace linfuse::binding
