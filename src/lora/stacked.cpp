// LoRA on the caller's stacks of factors, chosen by an id for each token.
#include "core/describe.h"
#include "core/footprint.h"
#include "core/profiler_range.h"
#include "linfuse/borrowed_lora.h"
#include "lora/gather.h"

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
  if (ids.dtype != DType::kInt32 && ids.dtype != DType::kInt64) {
    kCheck.fail("ids is ", ids.dtype, ", expected int32 or int64");
  }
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

}  // namespace

std::size_t scratch_bytes(const StackedLoraArgs& args) {
  check_arguments(args);
  return args.a && !args.buffer ? gather::shrunk_bytes(args.x.sizes[0], args.b.sizes[2]) : 0;
}

void add_lora(const StackedLoraArgs& args, Scratch scratch, Stream stream) {
  const ProfilerRange range("add_lora");
  const CallScratch memory(kCheck, scratch, scratch_bytes(args));
  memory.check_apart("y", args.y);
  memory.check_apart("x", args.x);
  memory.check_apart("a", args.a);
  memory.check_apart("b", args.b);
  memory.check_apart("ids", args.ids);
  const std::int64_t tokens = args.x.sizes[0];
  const std::int64_t rank = args.b.sizes[2];
  const gather::Stack b = stack_of(args.b, args.ids, args.scale);
  if (args.x.device.type == DeviceType::kCpu) check_ids_on_host(b, tokens);

  gather::Product expand = product_of(args.b, tokens, rows_of(args.x), rows_of(args.y));
  if (args.a) {
    expand.x = args.buffer ? rows_of(*args.buffer) : gather::shrunk_in(kCheck, memory, rank);
    expand.follows_shrink = rank > 0;
    gather::Product shrink = product_of(*args.a, tokens, rows_of(args.x), expand.x);
    shrink.accumulates = args.buffer.has_value();
    gather::run(shrink, stack_of(*args.a, args.ids, 1.0F), stream);
  }
  gather::run(expand, b, stream);
}

}  // namespace linfuse
