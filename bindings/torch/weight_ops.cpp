// The ops behind python/linfuse/weight.py.
#include <torch/csrc/stable/library.h>

#include "convert.h"

namespace linfuse::binding {
namespace {

/// Runs `pack` with PyTorch's allocator, and returns the bytes of codes, scales and any zeros.
template <class Pack>
std::vector<Tensor> packed_arrays(PackOptions options, const TensorView& source,
                                  const Tensor& destination, const Pack& pack) {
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
  pack(options);
  std::vector<Tensor> arrays;
  arrays.reserve(buffers.size());
  for (const Buffer& buffer : buffers) arrays.push_back(tensor_of(buffer));
  return arrays;
}

std::vector<Tensor> pack_op(const Tensor& weight, std::int64_t format, std::int64_t gate,
                            bool zero_point, const Tensor& destination) {
  const TensorView source = Arguments("pack").view("weight", weight);
  return packed_arrays({.format = static_cast<Format>(format),
                        .gate = static_cast<Gate>(gate),
                        .zero_point = zero_point},
                       source, destination,
                       [&](const PackOptions& options) { pack(source, options); });
}

std::vector<Tensor> pack_quantized_op(const Tensor& codes, const Tensor& scales,
                                      const std::optional<Tensor>& zeros, std::int64_t format,
                                      std::int64_t gate, const Tensor& destination) {
  const Arguments arguments("pack_quantized");
  const TensorView source = arguments.view("codes", codes);
  return packed_arrays({.format = static_cast<Format>(format), .gate = static_cast<Gate>(gate)},
                       source, destination, [&](const PackOptions& options) {
                         pack_quantized(
                             source, arguments.view("scales", scales),
                             zeros ? std::optional(arguments.view("zeros", *zeros)) : std::nullopt,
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
      "pack(Tensor weight, int format, int gate, bool zero_point, Tensor destination) -> Tensor[]");
  m.def(
      "pack_quantized(Tensor codes, Tensor scales, Tensor? zeros, int format, int gate, "
      "Tensor destination) -> Tensor[]");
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
