// LoRA on the caller's stacks of factors, chosen by an id for each token.
#include "adapters/gather.h"
#include "core/footprint.h"
#include "linfuse/borrowed_lora.h"
#include "ops/describe.h"
#include "ops/describe_tokens.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckAddLora;

void check_matrix(std::string_view name, const TensorView& matrix, const TensorView& x,
                  std::int64_t columns) {
  kCheck.shape(name, matrix, {x.sizes[0], columns});
  kCheck.floating(name, matrix.dtype);
  kCheck.device(name, matrix.device, x.device);
  kCheck.row_major(name, matrix);
}

void check_stack(std::string_view name, const TensorView& stack, Device device) {
  kCheck.axes(name, stack, 3);
  kCheck.floating(name, stack.dtype);
  kCheck.device(name, stack.device, device);
}

void check_ids(const TensorView& ids, const TensorView& x) {
  kCheck.shape("ids", ids, {x.sizes[0]});
  check_index_type(kCheck, "ids", ids.dtype);
  kCheck.device("ids", ids.device, x.device);
}

Footprint footprint_of(const TensorView& matrix) {
  return {rows_of(matrix), matrix.sizes[0], matrix.sizes[1]};
}

void check_written(std::string_view name, const TensorView& out, const StackedLoraArgs& args) {
  describe_output(kCheck, name, out);
  const auto check_apart = [&](std::string_view other, const Footprint& footprint) {
    if (overlap(footprint_of(out), footprint)) {
      kCheck.fail(name, " overlaps ", other, ", expected its own memory");
    }
  };
  check_apart("x", footprint_of(args.x));
  check_apart("b", Footprint::span_of(args.b));
  check_apart("ids", Footprint::span_of(args.ids));
  if (args.a) check_apart("a", Footprint::span_of(*args.a));
  if (&out != &args.y) check_apart("y", footprint_of(args.y));
}

void check_arguments(const StackedLoraArgs& args) {
  kCheck.axes("x", args.x, 2);
  check_stack("b", args.b, args.x.device);
  const std::int64_t rank = args.b.sizes[2];
  if (args.a) {
    check_stack("a", *args.a, args.x.device);
    kCheck.shape("a", *args.a, {args.b.sizes[0], rank, args.x.sizes[1]});
  }
  check_matrix("x", args.x, args.x, args.a ? args.x.sizes[1] : rank);
  check_matrix("y", args.y, args.x, args.b.sizes[1]);
  check_ids(args.ids, args.x);
  check_written("y", args.y, args);
  if (!args.buffer) return;
  if (!args.a) kCheck.fail("got buffer without a, expected both or only a");
  check_matrix("buffer", *args.buffer, args.x, rank);
  check_written("buffer", *args.buffer, args);
}

gather::Stack stack_of(const TensorView& factors, const TensorView& ids, float scale) {
  return {.first = {.data = static_cast<const std::byte*>(factors.data),
                    .outputs = factors.sizes[1],
                    .inputs = factors.sizes[2],
                    .output_stride = factors.strides[1],
                    .input_stride = factors.strides[2],
                    .scale = scale},
          .slot_bytes = factors.strides[0] * size_of(factors.dtype),
          .slots = factors.sizes[0],
          .ids = {.data = ids.data, .stride = ids.strides[0], .dtype = ids.dtype}};
}

gather::Product product_of(const TensorView& factors, std::int64_t tokens, Rows x, Rows out) {
  return {.device = factors.device,
          .dtype = factors.dtype,
          .tokens = tokens,
          .max_outputs = factors.sizes[1],
          .max_inputs = factors.sizes[2],
          .x = x,
          .out = out,
          .accumulates = true};
}

/// Only the CPU can look at ids without waiting for a device.
void check_ids_on_host(const gather::Stack& stack, std::int64_t tokens) {
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (stack.key(token) < stack.slots) continue;
    kCheck.fail("ids is ", stack.key(token), " for token ", token, ", expected less than the ",
                stack.slots, " slots, or a negative id for no adapter");
  }
}

class StackedCall final : public Plan::State {
 public:
  explicit StackedCall(const StackedLoraArgs& args) : State(kCheck), args_(args) {
    check_arguments(args);
  }

  [[nodiscard]] std::string_view kernel() const override {
    return gather::kernel_name(args_.x.device.type);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    ScratchCarver carver;
    shrunk_in(carver);
    return ScratchCarver::with_slack(carver.bytes());
  }

 private:
  [[nodiscard]] std::int64_t tokens() const { return args_.x.sizes[0]; }
  [[nodiscard]] std::int64_t rank() const { return args_.b.sizes[2]; }
  [[nodiscard]] bool empty() const override { return tokens() == 0; }

  [[nodiscard]] std::string problem_text() const override {
    return concat(args_.x.device, ' ', args_.x.dtype, " tokens=", tokens(), " k=", args_.x.sizes[1],
                  " n=", args_.y.sizes[1], " rank=", rank());
  }

  /// What b multiplies.
  Rows shrunk_in(ScratchCarver& carver) const {
    if (!args_.a) return rows_of(args_.x);
    return args_.buffer ? rows_of(*args_.buffer) : gather::carve_shrunk(tokens(), rank(), carver);
  }

  void check_apart(const CallScratch& scratch) const override {
    scratch.check_apart("y", args_.y);
    scratch.check_apart("x", args_.x);
    scratch.check_apart("a", args_.a);
    scratch.check_apart("b", args_.b);
    scratch.check_apart("ids", args_.ids);
  }

  void launch(void* scratch, Stream stream) const override {
    const gather::Stack b = stack_of(args_.b, args_.ids, args_.scale);
    if (args_.x.device.type == DeviceType::kCpu) check_ids_on_host(b, tokens());
    ScratchCarver carver(scratch);
    gather::Product expand = product_of(args_.b, tokens(), shrunk_in(carver), rows_of(args_.y));
    if (args_.a) {
      expand.follows_shrink = rank() > 0;
      gather::Product shrink = product_of(*args_.a, tokens(), rows_of(args_.x), expand.x);
      shrink.accumulates = args_.buffer.has_value();
      gather::run(shrink, stack_of(*args_.a, args_.ids, 1.0F), stream);
    }
    gather::run(expand, b, stream);
  }

  StackedLoraArgs args_;
};

}  // namespace

Plan::Plan(const StackedLoraArgs& args) : state_(std::make_shared<StackedCall>(args)) {}

std::size_t scratch_bytes(const StackedLoraArgs& args) { return Plan(args).scratch_bytes(); }

void add_lora(const StackedLoraArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

}  // namespace linfuse
