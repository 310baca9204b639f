// The ops behind python/linfuse/weight.py.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "convert.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

/// The bytes of a weight's arrays, and whether it fits float16.
using Packed = std::tuple<std::vector<Tensor>, bool>;

/// Runs `pack` with PyTorch's allocator.
template <class Pack>
Packed packed_arrays(PackOptions options, const TensorView& source, const Tensor& destination,
                     const Pack& pack) {
  const Device device = device_of(destination);
  if (source.device.type == DeviceType::kCuda && device.type == DeviceType::kCuda &&
      source.device != device) {
    throw InvalidArgument("pack: the source is on another GPU, expected it there or on the CPU");
  }
  std::vector<Buffer> buffers;
  options.device = device;
  options.stream = current_stream(device.type == DeviceType::kCuda ? device : source.device);
  options.allocator = [&](std::size_t bytes, Device where) {
    return buffers.emplace_back(allocate_tensor(bytes, where));
  };
  const WeightView view = pack(options).view();
  std::vector<Tensor> arrays;
  arrays.reserve(buffers.size());
  for (const Buffer& buffer : buffers) arrays.push_back(tensor_of(buffer));
  return {arrays, view.seal.facts(view).value_or(Seal::Facts{}).fits_float16};
}

/// `spec` is what `Arguments::weight` takes.
PackOptions options_of(const Ints& spec) {
  return {.format = static_cast<Format>(spec.at(0)),
          .gate = static_cast<Gate>(spec.at(1)),
          .group_size = spec.at(3),
          .activations = activation_quantization(spec.at(4), spec.at(5))};
}

Packed pack_op(const Tensor& weight, const Ints& spec, bool zero_point, const Tensor& destination) {
  const TensorView source = Arguments("pack").view("weight", weight);
  PackOptions given = options_of(spec);
  given.zero_point = zero_point;
  return packed_arrays(given, source, destination,
                       [&](const PackOptions& options) { return pack(source, options); });
}

Packed pack_quantized_op(const Tensor& codes, const Tensor& scales,
                         const std::optional<Tensor>& zeros, const std::optional<Tensor>& g_idx,
                         const Ints& spec, const Tensor& destination) {
  const Arguments arguments("pack_quantized");
  const TensorView source = arguments.view("codes", codes);
  PackOptions given = options_of(spec);
  given.g_idx = arguments.view("g_idx", g_idx);
  return packed_arrays(given, source, destination, [&](const PackOptions& options) {
    return pack_quantized(source, arguments.view("scales", scales), arguments.view("zeros", zeros),
                          options);
  });
}

void dequantize_op(const std::vector<Tensor>& weight, const Ints& spec, const Tensor& out) {
  Arguments arguments("dequantize");
  dequantize(arguments.weight(weight, spec), arguments.view("dtype", out),
             current_stream(device_of(out)));
}

void unpack_codes_op(const std::vector<Tensor>& weight, const Ints& spec, const Tensor& out) {
  Arguments arguments("unpack");
  const WeightView view = arguments.weight(weight, spec);
  unpack_codes(view, arguments.view("out", out), current_stream(view.parts[0].device));
}

}  // namespace

// `destination` is any tensor on the device where the result should live.
STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def(
      "pack(Tensor weight, int[] weight_spec, bool zero_point, Tensor destination) -> (Tensor[], "
      "bool)");
  m.def(
      "pack_quantized(Tensor codes, Tensor scales, Tensor? zeros, Tensor? g_idx, int[] "
      "weight_spec, "
      "Tensor destination) -> (Tensor[], bool)");
  m.def("dequantize(Tensor[] weight, int[] weight_spec, Tensor(a!) out) -> ()");
  m.def("unpack_codes(Tensor[] weight, int[] weight_spec, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("pack", TORCH_BOX(&pack_op));
  m.impl("pack_quantized", TORCH_BOX(&pack_quantized_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("unpack_codes", TORCH_BOX(&unpack_codes_op));
}

}  // namespace linfuse::binding
