// The ops behind python/linfuse/weight.py.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "errors.h"
#include "operands.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

#define LINFUSE_PACKED_SCHEMA                                                                   \
  "(Tensor? codes, Tensor? scales, Tensor? zeros, Tensor? places, Tensor? global_scales, bool " \
  "fits_float16, bool has_block_scales)"

/// Packs on a GPU what goes from it to it, and the rest on the host. A dense `source` is only
/// checked, as Python has put it in place.
PackOptions options_of(const Scheme& scheme, const TensorView& source, Device destination) {
  return {.format = scheme.format,
          .gate = scheme.gate,
          .group_size = scheme.group_size,
          .activations = scheme.quantization(),
          .device = source.device == destination ? destination : Device{},
          .stream = current_stream(destination),
          .allocator = allocate_tensor};
}

/// Copies each array of a quantised weight to a tensor of its type and shape.
void give_arrays(const Stack& stack, const Weight& packed, Device device) {
  const auto copy_of = [&](const std::optional<TensorView>& array) -> Optional {
    if (!array || packed.view().format == Format::kDense) return std::nullopt;
    Tensor copy =
        empty({array->sizes.data(), static_cast<std::size_t>(array->axes)}, array->dtype, device);
    torch::stable::copy_(copy, borrow(*array));
    return copy;
  };
  const WeightView& view = packed.view();
  const std::array arrays{copy_of(view.parts[0]), copy_of(view.scales), copy_of(view.zeros),
                          copy_of(view.places), copy_of(view.global_scales)};
  int index = 0;
  for (const Optional& array : arrays) stack.give(array, index++);
  const Seal::Facts facts = view.seal.facts(view).value_or(Seal::Facts{});
  stack.give(facts.fits_float16, index);
  stack.give(facts.has_block_scales, index + 1);
}

void pack_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const auto weight = stack.take<Tensor>();
  const auto zero_point = stack.take<bool>();
  const auto destination = stack.take<Tensor>();
  const Scheme scheme = Scheme::take(stack);
  const TensorView source = Arguments("pack").view("weight", weight);
  PackOptions options = options_of(scheme, source, device_of(destination));
  options.zero_point = zero_point;
  give_arrays(stack, pack(source, options), device_of(destination));
}

void pack_quantized_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const auto codes = stack.take<Tensor>();
  const auto scales = stack.take<Tensor>();
  const auto zeros = stack.take<Optional>();
  const auto g_idx = stack.take<Optional>();
  const auto global_scale = stack.take<Optional>();
  const auto global_divisor = stack.take<Optional>();
  const auto words = static_cast<Words>(stack.take<std::int64_t>());
  const Device device = device_of(stack.take<Tensor>());
  const Scheme scheme = Scheme::take(stack);
  const Arguments arguments("pack_quantized");
  const TensorView source = arguments.view("codes", codes);
  PackOptions options = options_of(scheme, source, device);
  options.words = words;
  options.k = scheme.k;
  options.g_idx = arguments.view("g_idx", g_idx);
  options.global_scale = arguments.view("global_scale", global_scale);
  options.global_divisor = arguments.view("global_divisor", global_divisor);
  give_arrays(stack,
              pack_quantized(source, arguments.view("scales", scales),
                             arguments.view("zeros", zeros), options),
              device);
}

void dequantize_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const auto out = stack.take<Tensor>();
  const WeightOperands weight = WeightOperands::take(stack);
  Arguments arguments("dequantize");
  dequantize(weight.view(arguments), arguments.view("dtype", out), current_stream(device_of(out)));
}

void unpack_codes_op(StableIValue* values, std::uint64_t inputs, std::uint64_t /*outputs*/) {
  Stack stack(values, inputs);
  const auto out = stack.take<Tensor>();
  const WeightOperands weight = WeightOperands::take(stack);
  Arguments arguments("unpack");
  const WeightView view = weight.view(arguments);
  unpack_codes(view, arguments.view("out", out), current_stream(view.parts[0].device));
}

}  // namespace

// `destination` is any tensor on the device where the result should live. Every other tensor is
// there too, or on the CPU.
STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("pack(Tensor weight, bool zero_point, Tensor destination, " LINFUSE_SCHEME_SCHEMA
        ") -> " LINFUSE_PACKED_SCHEMA);
  m.def(
      "pack_quantized(Tensor codes, Tensor scales, Tensor? zeros, Tensor? g_idx, "
      "Tensor? global_scale, Tensor? global_divisor, int words, Tensor "
      "destination, " LINFUSE_SCHEME_SCHEMA ") -> " LINFUSE_PACKED_SCHEMA);
  m.def("dequantize(Tensor(a!) out, " LINFUSE_WEIGHT_SCHEMA ") -> ()");
  m.def("unpack_codes(Tensor(a!) out, " LINFUSE_WEIGHT_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("pack", &tagged<&pack_op>);
  m.impl("pack_quantized", &tagged<&pack_quantized_op>);
  m.impl("dequantize", &tagged<&dequantize_op>);
  m.impl("unpack_codes", &tagged<&unpack_codes_op>);
}

}  // namespace linfuse::binding
