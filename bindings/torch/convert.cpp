#include "convert.h"

#include <omp.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace linfuse::binding {
namespace {

struct TypeNames {
  DType ours;
  ScalarType theirs;
  std::int32_t (*in_c_interface)();
};

constexpr std::array<TypeNames, 8> kDTypes{{
    {DType::kBFloat16, ScalarType::BFloat16, aoti_torch_dtype_bfloat16},
    {DType::kFloat16, ScalarType::Half, aoti_torch_dtype_float16},
    {DType::kFloat32, ScalarType::Float, aoti_torch_dtype_float32},
    {DType::kInt8, ScalarType::Char, aoti_torch_dtype_int8},
    {DType::kInt32, ScalarType::Int, aoti_torch_dtype_int32},
    {DType::kInt64, ScalarType::Long, aoti_torch_dtype_int64},
    {DType::kFloat8E4M3, ScalarType::Float8_e4m3fn, aoti_torch_dtype_float8_e4m3fn},
    {DType::kFloat8E5M2, ScalarType::Float8_e5m2, aoti_torch_dtype_float8_e5m2},
}};

const TypeNames& names_of(DType dtype) {
  return *std::ranges::find(kDTypes, dtype, &TypeNames::ours);
}

/// Asks a getter of PyTorch's C interface. `Tensor`'s own methods make several such calls each.
template <class Value>
Value ask(AOTITorchError (*getter)(AtenTensorHandle, Value*), const Tensor& tensor) {
  Value value{};
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

std::optional<DType> known_dtype(const Tensor& tensor) {
  const std::int32_t code = ask(aoti_torch_get_dtype, tensor);
  for (const TypeNames& names : kDTypes) {
    if (names.in_c_interface() == code) return names.ours;
  }
  return std::nullopt;
}

std::optional<Device> known_device(const Tensor& tensor) {
  const std::int32_t type = ask(aoti_torch_get_device_type, tensor);
  if (type == aoti_torch_device_type_cuda()) {
    return Device{DeviceType::kCuda, tensor.get_device_index()};
  }
  return type == aoti_torch_device_type_cpu() ? std::optional(Device{}) : std::nullopt;
}

/// Spares a call the boxed dispatch of `torch::stable::empty`, but gives no reason for a failure.
std::optional<Tensor> empty_unboxed(torch::headeronly::IntHeaderOnlyArrayRef sizes, DType dtype,
                                    Device device) {
  std::array<std::int64_t, TensorView::kMaxAxes> strides{};
  if (sizes.size() > strides.size()) return std::nullopt;
  std::int64_t stride = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    const std::int64_t size = std::max<std::int64_t>(sizes[axis], 1);
    if (__builtin_mul_overflow(stride, size, &stride)) return std::nullopt;
  }
  const bool on_gpu = device.type == DeviceType::kCuda;
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      static_cast<std::int64_t>(sizes.size()), sizes.data(), strides.data(),
      names_of(dtype).in_c_interface(),
      on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(), device.index, &handle);
  return status == AOTI_TORCH_SUCCESS ? std::optional(Tensor(handle)) : std::nullopt;
}

torch::stable::Device torch_device(Device device) {
  using Type = torch::headeronly::DeviceType;
  return device.type == DeviceType::kCuda ? torch::stable::Device(Type::CUDA, device.index)
                                          : torch::stable::Device(Type::CPU);
}

/// The deleter of a Buffer that a tensor backs.
struct TensorOwner {
  Tensor tensor;
  void operator()(void* /*data*/) const {}
};

}  // namespace

Arguments::Arguments(std::string_view operation) : operation_(operation) {
  // OpenMP's setting is a thread's own, and PyTorch tells a new thread only when it is asked.
  omp_set_num_threads(static_cast<int>(torch::stable::get_num_threads()));
}

void Arguments::fail(std::string_view name, const std::string& problem) const {
  throw InvalidArgument(std::string(operation_) + ": " + std::string(name) + " " + problem);
}

DType Arguments::dtype(std::string_view name, ScalarType type) const {
  for (const TypeNames& names : kDTypes) {
    if (names.theirs == type) return names.ours;
  }
  fail(name, std::string("has dtype ") + torch::headeronly::toString(type) +
                 ", expected float32, float16 or bfloat16 (int8 or fp8 for codes and in matmul, "
                 "int32 or int64 for ids)");
}

TensorView Arguments::view(std::string_view name, const Tensor& tensor) const {
  const std::optional<Device> device = known_device(tensor);
  if (!device) fail(name, "is on neither a CPU nor a CUDA device");
  const auto axes = static_cast<std::size_t>(tensor.dim());
  const IntSpan sizes(ask(aoti_torch_get_sizes, tensor), axes);
  const IntSpan strides(ask(aoti_torch_get_strides, tensor), axes);
  if (axes > TensorView::kMaxAxes) {
    fail(name, "has " + std::to_string(axes) + " axes, expected at most " +
                   std::to_string(TensorView::kMaxAxes));
  }
  const std::optional<DType> known = known_dtype(tensor);
  return {tensor.const_data_ptr(), known ? *known : dtype(name, tensor.scalar_type()), *device,
          sizes, strides};
}

TensorView Arguments::contiguous(std::string_view name, const Tensor& tensor) {
  return view(name, copies_.emplace_back(torch::stable::contiguous(tensor)));
}

TensorView Arguments::row_major(std::string_view name, const Tensor& tensor) {
  const TensorView direct = view(name, tensor);
  return is_row_major(direct) ? direct : contiguous(name, tensor);
}

std::optional<TensorView> Arguments::row_major(std::string_view name,
                                               const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(row_major(name, *tensor)) : std::nullopt;
}

TensorView Arguments::ids(const Tensor& ids, std::string_view name) {
  return ids.dim() <= 1 || ids.is_contiguous() ? view(name, ids) : contiguous(name, ids);
}

Output::Output(const Arguments& arguments, std::string_view name, const Tensor& tensor)
    : tensor_(tensor), view_(arguments.view(name, tensor)) {
  if (is_row_major(view_)) return;
  if (may_overlap_itself(view_)) {
    arguments.fail(name,
                   "is a broadcast or overlapping view, expected elements that do not overlap");
  }
  view_ = arguments.view(name, copy_.emplace(torch::stable::contiguous(tensor)));
}

void Output::write_back() const {
  if (!copy_) return;
  Tensor destination = tensor_;
  torch::stable::copy_(destination, *copy_);
}

Device device_of(const Tensor& like) { return known_device(like).value_or(Device{}); }

Tensor empty(torch::headeronly::IntHeaderOnlyArrayRef sizes, DType dtype, Device device,
             bool pinned) {
  if (auto tensor = pinned ? std::nullopt : empty_unboxed(sizes, dtype, device)) {
    return std::move(*tensor);
  }
  try {
    return torch::stable::empty(sizes, names_of(dtype).theirs, std::nullopt, torch_device(device),
                                pinned ? std::optional(true) : std::nullopt);
  } catch (const std::runtime_error& error) {
    throw DeviceOutOfMemory(
        std::string(device.type == DeviceType::kCuda ? "on the GPU: " : "on the CPU: ") +
        error.what());
  }
}

Tensor borrow(const TensorView& view) {
  const auto axes = static_cast<std::size_t>(view.axes);
  if (view.elements() == 0) return empty({view.sizes.data(), axes}, view.dtype, view.device);
  return torch::stable::from_blob(view.data, {view.sizes.data(), axes}, {view.strides.data(), axes},
                                  torch_device(view.device), names_of(view.dtype).theirs);
}

Tensor empty_with_columns(const TensorView& x, std::int64_t columns, DType dtype) {
  auto sizes = x.sizes;
  if (x.axes > 0) sizes[x.axes - 1] = columns;
  return empty({sizes.data(), static_cast<std::size_t>(x.axes)}, dtype, x.device);
}

Buffer allocate_tensor(std::size_t bytes, Device device) {
  const Tensor tensor = empty({static_cast<std::int64_t>(bytes)}, DType::kInt8, device);
  return {tensor.data_ptr(), TensorOwner{tensor}};
}

Buffer allocate_pinned_tensor(std::size_t bytes, Device device) {
  const Tensor tensor = empty({static_cast<std::int64_t>(bytes)}, DType::kInt8, device, true);
  return {tensor.data_ptr(), TensorOwner{tensor}};
}

const Tensor& tensor_of(const Buffer& buffer) {
  return std::get_deleter<TensorOwner>(buffer)->tensor;
}

}  // namespace linfuse::binding
