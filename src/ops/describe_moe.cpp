#include <cmath>

#include "core/activation.h"
#include "ops/describe.h"
#include "ops/describe_tokens.h"
#include "ops/describe_weight.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckMoe;

/// So that a GPU can count pairs, and tiles of them, in 32 bits.
constexpr std::int64_t kMaxPairs = 1 << 30;

/// `layer` has the call's device, tokens and type.
Problem describe_layer(const std::string& name, const ExpertLayer& given, const MoeArgs& args,
                       Problem layer) {
  const WeightView& weight = given.weight;
  layer.weight = describe_experts(kCheck, name, weight);
  layer.k = weight.k;
  layer.n = weight.rows();
  layer.gate = weight.gate;
  layer.batch_invariant = args.batch_invariant;
  const TensorView& matrices = weight.parts[0];
  const std::int64_t experts = matrices.sizes[0];
  kCheck.device(name, matrices.device, layer.device);
  if (weight.format == Format::kDense && matrices.dtype != args.x.dtype) {
    kCheck.fail(name, " is ", matrices.dtype, ", expected ", args.x.dtype, " like x");
  }
  if (given.bias) {
    const std::string bias = name + "_bias";
    kCheck.shape(bias, *given.bias, {experts, layer.n});
    kCheck.floating(bias, given.bias->dtype);
    kCheck.device(bias, given.bias->device, layer.device);
    kCheck.row_major(bias, *given.bias);
    layer.bias = rows_of(*given.bias);
  }
  if (given.adapters) {
    if (!args.adapter_ids) kCheck.fail("got only adapters, expected adapter_ids with them");
    layer.adapters = describe_adapters(kCheck, *given.adapters, *args.adapter_ids, args.x, layer,
                                       static_cast<int>(experts), name + "'s pool");
  }
  return layer;
}

void check_swiglu(const MoeArgs& args) {
  const auto [limit, alpha, beta] = args.swiglu;
  if (!(limit > 0)) kCheck.fail("swiglu_limit is ", limit, ", expected a positive number");
  if (!std::isfinite(alpha)) kCheck.fail("swiglu_alpha is ", alpha, ", expected a finite number");
  if (!std::isfinite(beta)) kCheck.fail("swiglu_beta is ", beta, ", expected a finite number");
  if (alpha != 1 && args.activation != Activation::kSilu) {
    kCheck.fail("swiglu_alpha is set beside the activation ", name_of(args.activation),
                ", expected silu");
  }
  if (args.swiglu != Swiglu{} && args.gate_up.weight.gate == Gate::kNone) {
    kCheck.fail("a swiglu option is set, expected a gate in gate_up with it");
  }
}

void check_layers_fit(const MoeArgs& args, const MoeProblem& p) {
  if (p.down.gated()) kCheck.fail("down has a gate, expected none");
  const std::int64_t experts = args.down.weight.parts[0].sizes[0];
  if (experts != p.experts || p.down.k != p.up.columns()) {
    kCheck.fail("down has shape [", experts, ", ", p.down.n, ", ", p.down.k, "], expected [",
                p.experts, ", ", p.down.n, ", ", p.up.columns(), "] after a gate_up ",
                p.up.gated() ? "with" : "without", " a gate");
  }
  if (args.adapter_ids && !args.gate_up.adapters && !args.down.adapters) {
    kCheck.fail("got only adapter_ids, expected adapters with them");
  }
}

void describe_routing(const MoeArgs& args, MoeProblem& p) {
  const TensorView& ids = args.expert_ids;
  const std::int64_t choices = ids.axes > 0 ? ids.sizes[ids.axes - 1] : 1;
  check_rows_of_tokens(kCheck, "expert_ids", ids, args.x, choices);
  check_index_type(kCheck, "expert_ids", ids.dtype);
  check_per_token(kCheck, "expert_weights", args.expert_weights, args.x, choices);
  kCheck.range("the number of choices", choices, 0, kMaxPairs);
  kCheck.range("the number of expert_ids", ids.elements(), 0, kMaxPairs);
  p.choices = static_cast<int>(choices);
  p.expert_ids = rows_of(ids);
  p.expert_weights = rows_of(args.expert_weights);
}

}  // namespace

void for_each_input(const MoeProblem& p,
                    const std::function<void(std::string_view, const Footprint&)>& visit) {
  visit("x", {p.up.x, p.tokens, p.up.k});
  visit("expert_ids", {p.expert_ids, p.tokens, p.choices});
  visit("expert_weights", {p.expert_weights, p.tokens, p.choices});
  for (const Problem* layer : {&p.up, &p.down}) {
    const bool is_up = layer == &p.up;
    visit(is_up ? "gate_up_bias" : "down_bias", {layer->bias, p.experts, layer->n});
    visit("adapter_ids", {layer->adapters.ids, p.tokens, 1});
    for_each_footprint(
        layer->weight, layer->k, layer->x.dtype,
        [&](const Footprint& array) { visit(is_up ? "gate_up" : "down", array); }, p.experts);
  }
}

MoeProblem describe(const MoeArgs& args) {
  check_matrices(kCheck, "gate_up", args.gate_up.weight.parts[0]);
  Problem input = describe_input(kCheck, args.x, args.gate_up.weight.k);
  MoeProblem p{.device = input.device, .tokens = input.tokens};
  p.up = describe_layer("gate_up", args.gate_up, args, input);
  input.x = {.dtype = input.x.dtype};
  p.down = describe_layer("down", args.down, args, input);
  p.experts = static_cast<int>(args.gate_up.weight.parts[0].sizes[0]);
  check_layers_fit(args, p);

  kCheck.range("activation", static_cast<int>(args.activation), 0, kLastActivation);
  check_swiglu(args);
  p.up.activation = args.activation;
  p.up.swiglu = args.swiglu;
  describe_routing(args, p);

  check_per_token(kCheck, "out", args.out, args.x, p.down.n);
  p.out = describe_output(kCheck, "out", args.out);
  for_each_input(p, [&](std::string_view name, const Footprint& input_memory) {
    if (overlap({p.out, p.tokens, p.down.n}, input_memory)) {
      kCheck.fail("out overlaps ", name, ", expected its own memory");
    }
  });
  return p;
}

}  // namespace linfuse
