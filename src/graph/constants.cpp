#include "graph/constants.h"

#include "core/device.h"
#include "core/dtype.h"
#include "graph/calls.h"
#include "strided/map.h"

namespace linfuse::graph {
namespace {

TensorView contiguous_like(const TensorView& tensor, const void* data, DType dtype, Device device) {
  return {data, dtype, device, std::span(tensor.sizes).first(tensor.axes)};
}

void copy_to_host(const TensorView& tensor, void* destination, DType dtype, Stream stream) {
  elementwise::copy(HostTensor(tensor, stream).view(),
                    contiguous_like(tensor, destination, dtype, {}), nullptr);
}

}  // namespace

std::vector<float> host_values(const TensorView& tensor, Stream stream) {
  std::vector<float> values(tensor.elements());
  copy_to_host(tensor, values.data(), DType::kFloat32, stream);
  return values;
}

Constants::Constants(const Program::State& program, const ExecutorOptions& options)
    : program_(program), options_(options) {
  static constexpr float kZero = 0;
  zero_ = on_device({&kZero, DType::kFloat32, Device{}, {}});
  bytes_ = 0;
  const auto keep = [&](const std::vector<Value>& values) {
    for (const Value value : values) {
      const Node& node = program.body[value];
      if (node.op == Op::kConstant && !tensors_.contains(value))
        tensors_[value] = on_device(node.data);
    }
  };
  for (const auto& [node, partition] : program.steps) {
    keep(partition != nullptr ? pack_weights(partition->call) : program.body[node].operands);
  }
  keep(program.body.outputs);
}

const Weight* Constants::quantized(const Call& call) const {
  return call.branches.front().weight_scale != kNoValue ? find(call.branches) : nullptr;
}

const Weight* Constants::dense(const Branch& branch) const { return find({&branch, 1}); }

Constants::Key Constants::key_of(std::span<const Branch> branches) {
  Key key;
  for (const Branch& b : branches) {
    key.push_back({b.weight.value, b.weight.transposed ? 1 : 0, b.weight_scale, b.weight_zero});
  }
  return key;
}

const Weight* Constants::find(std::span<const Branch> branches) const {
  const auto found = weights_.find(key_of(branches));
  return found != weights_.end() ? &found->second : nullptr;
}

std::vector<Value> Constants::pack_weights(const Call& call) {
  if (!call.is_layer) return operands_of(call);
  const bool codes = call.branches.front().weight_scale != kNoValue;
  if (codes) pack_once(call.branches);
  Call rest = call;
  for (Branch& branch : rest.branches) {
    if (!is_bound(program_.body, program_.options, branch.weight.value)) continue;
    if (!codes) pack_once({&branch, 1});
    branch.weight.value = branch.weight_scale = branch.weight_zero = kNoValue;
  }
  return operands_of(rest);
}

void Constants::pack_once(std::span<const Branch> branches) {
  if (find(branches) != nullptr) return;
  const Branch& first = branches.front();
  const bool codes = first.weight_scale != kNoValue;
  const PackOptions options{.format = codes ? Format::kInt8 : Format::kDense,
                            .device = program_.options.device,
                            .stream = options_.stream,
                            .allocator = options_.allocator};
  Weight weight = codes ? pack_codes(branches, options)
                        : pack(weight_rows(first, program_.body[first.weight.value].data), options);
  bytes_ += weight.bytes();
  weights_.emplace(key_of(branches), std::move(weight));
}

Weight Constants::pack_codes(std::span<const Branch> branches, const PackOptions& options) const {
  std::vector<std::int8_t> codes;
  std::vector<float> scales;
  std::vector<float> zeros;
  bool has_zeros = false;
  std::int64_t k = 0;
  for (const Branch& branch : branches) {
    const TensorView rows = weight_rows(branch, program_.body[branch.weight.value].data);
    k = rows.sizes[1];
    codes.resize(codes.size() + rows.elements());
    copy_to_host(rows, codes.data() + codes.size() - rows.elements(), DType::kInt8, options.stream);
    const auto append = [&](std::vector<float>& all, Value value) {
      const std::vector<float> own = value != kNoValue
                                         ? host_values(program_.body[value].data, options.stream)
                                         : std::vector{0.0F};
      for (std::int64_t row = 0; row < rows.sizes[0]; ++row) all.push_back(own[row % own.size()]);
    };
    append(scales, branch.weight_scale);
    append(zeros, branch.weight_zero);
    has_zeros = has_zeros || branch.weight_zero != kNoValue;
  }
  const std::int64_t n = std::ssize(scales);
  const TensorView zero_view(zeros.data(), DType::kFloat32, {}, {n, 1});
  return pack_quantized({codes.data(), DType::kInt8, {}, {n, k}},
                        {scales.data(), DType::kFloat32, {}, {n, 1}},
                        has_zeros ? std::optional(zero_view) : std::nullopt, options);
}

TensorView Constants::on_device(const TensorView& tensor) {
  const Device device = program_.options.device;
  if (tensor.device == device) return tensor;
  const std::size_t bytes = tensor.elements() * size_of(tensor.dtype);
  const Buffer staging = allocate(bytes, {});
  copy_to_host(tensor, staging.get(), tensor.dtype, options_.stream);
  void* const memory = buffers_.emplace_back(options_.allocator(bytes, device)).get();
  upload(memory, device, staging.get(), bytes, options_.stream);
  bytes_ += bytes;
  return contiguous_like(tensor, memory, tensor.dtype, device);
}

}  // namespace linfuse::graph
