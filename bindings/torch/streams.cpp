#include "streams.h"

#include <dlfcn.h>

#include <string>

namespace linfuse::binding {
namespace {

/// Looked up at run time, so that one binary loads under CPU-only and CUDA builds of PyTorch.
class TorchCuda {
 public:
  TorchCuda() {
    find(get_stream, "aoti_torch_get_current_cuda_stream");
    find(allocate, "aoti_torch_cuda_caching_allocator_raw_alloc");
    find(release, "aoti_torch_cuda_caching_allocator_raw_delete");
  }

  AOTITorchError (*get_stream)(std::int32_t device, void** stream) = nullptr;
  /// On the current device and its current stream.
  AOTITorchError (*allocate)(std::uint64_t bytes, void** data) = nullptr;
  AOTITorchError (*release)(void* data) = nullptr;

 private:
  template <class Function>
  void find(Function& function, const char* name) const {
    if (library_ != nullptr) function = reinterpret_cast<Function>(dlsym(library_, name));
  }

  void* library_ = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
};

const TorchCuda& torch_cuda() {
  static const TorchCuda functions;
  return functions;
}

/// Spares a call the making of a tensor. It gives null if it can't, and no reason.
void* allocate_raw(std::size_t bytes, Device device) {
  if (device.type != DeviceType::kCuda || torch_cuda().allocate == nullptr) return nullptr;
  std::int32_t current = 0;
  void* data = nullptr;
  const bool allocated = aoti_torch_get_current_device_index(&current) == AOTI_TORCH_SUCCESS &&
                         current == device.index &&
                         torch_cuda().allocate(bytes, &data) == AOTI_TORCH_SUCCESS;
  return allocated ? data : nullptr;
}

}  // namespace

Stream current_stream(Device device) {
  if (device.type == DeviceType::kCpu) return nullptr;
  const auto get_stream = torch_cuda().get_stream;
  if (get_stream == nullptr) throw DeviceError("this build of PyTorch has no CUDA streams");
  Stream stream = nullptr;
  if (get_stream(device.index, &stream) != AOTI_TORCH_SUCCESS) {
    throw DeviceError("PyTorch has no current stream on cuda:" + std::to_string(device.index));
  }
  return stream;
}

StreamScratch::StreamScratch(std::size_t bytes, Device device) {
  if (bytes == 0) return;
  memory_ = {allocate_raw(bytes, device), bytes};
  if (memory_.data != nullptr) return;
  memory_.data =
      tensor_.emplace(empty({static_cast<std::int64_t>(bytes)}, DType::kInt8, device)).data_ptr();
}

StreamScratch::~StreamScratch() {
  if (memory_.data != nullptr && !tensor_) torch_cuda().release(memory_.data);
}

}  // namespace linfuse::binding
