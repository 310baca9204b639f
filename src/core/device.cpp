#include "core/device.h"

#include <omp.h>

#include <cstring>
#include <new>

#include "core/backend.h"
#include "core/footprint.h"
#include "core/fp8.h"

namespace linfuse {
namespace {

constexpr std::align_val_t kCacheLine{64};

float load_any(const void* data, DType dtype, std::int64_t index) {
  switch (dtype) {
    case DType::kInt8: return static_cast<const std::int8_t*>(data)[index];
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return fp8_to_float(static_cast<const std::uint8_t*>(data)[index], dtype);
    case DType::kInt32: return static_cast<float>(static_cast<const std::int32_t*>(data)[index]);
    case DType::kInt64: return static_cast<float>(static_cast<const std::int64_t*>(data)[index]);
    default: return load_float(data, dtype, index);
  }
}

}  // namespace

DeviceInfo query_device(Device device) {
  if (device.type == DeviceType::kCuda) return cuda::query_device(device.index);
  return {.type = DeviceType::kCpu, .processors = omp_get_max_threads()};
}

Buffer allocate(std::size_t bytes, Device device) {
  if (device.type == DeviceType::kCuda) return cuda::allocate(bytes, device.index);
  return {::operator new(bytes, kCacheLine),
          [](void* memory) { ::operator delete(memory, kCacheLine); }};
}

void start_upload(void* destination, Device device, const void* source, std::size_t bytes,
                  Stream stream) {
  if (device.type == DeviceType::kCuda) {
    cuda::start_copy(destination, source, bytes, device.index, stream);
  } else {
    std::memcpy(destination, source, bytes);
  }
}

void synchronize(Device device, Stream stream) {
  if (device.type == DeviceType::kCuda) cuda::synchronize(device.index, stream);
}

void upload(void* destination, Device device, const void* source, std::size_t bytes,
            Stream stream) {
  if (bytes == 0) return;
  start_upload(destination, device, source, bytes, stream);
  synchronize(device, stream);
}

HostTensor::HostTensor(const TensorView& tensor, Stream stream) : view_(tensor) {
  const std::size_t bytes = Footprint::span_of(tensor).width;
  if (tensor.device.type == DeviceType::kCpu || bytes == 0) return;
  copy_ = allocate(bytes, Device{});
  cuda::start_copy(copy_.get(), tensor.data, bytes, tensor.device.index, stream);
  synchronize(tensor.device, stream);
  view_.data = copy_.get();
  view_.device = Device{};
}

float HostTensor::at(std::int64_t row, std::int64_t column) const {
  return load_any(view_.data, view_.dtype, row * view_.strides[0] + column * view_.strides[1]);
}

}  // namespace linfuse
