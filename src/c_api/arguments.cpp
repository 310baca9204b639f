#include "c_api/arguments.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace linfuse::c_api {
namespace {

// DLPack 1.1 added these, and the header at hand may be older.
constexpr int kFloat8E4M3Code = 10;
constexpr int kFloat8E5M2Code = 12;

/// No struct of ours will grow this far, so a larger size was never set.
constexpr std::size_t kMaxStructBytes = 1024;

constexpr std::size_t kAlignment = 16;

struct KnownType {
  int code;
  int bits;
  DType dtype;
};

constexpr std::array kTypes{KnownType{kDLFloat, 32, DType::kFloat32},
                            KnownType{kDLFloat, 16, DType::kFloat16},
                            KnownType{kDLBfloat, 16, DType::kBFloat16},
                            KnownType{kDLInt, 8, DType::kInt8},
                            KnownType{kDLInt, 32, DType::kInt32},
                            KnownType{kDLInt, 64, DType::kInt64},
                            KnownType{kFloat8E4M3Code, 8, DType::kFloat8E4M3},
                            KnownType{kFloat8E5M2Code, 8, DType::kFloat8E5M2}};

}  // namespace

DType Arguments::to_dtype(std::string_view name, DLDataType type) const {
  for (const auto& [code, bits, dtype] : kTypes) {
    if (code == type.code && bits == type.bits && type.lanes == 1) return dtype;
  }
  fail(name, " has DLPack type code ", int{type.code}, " with ", int{type.bits}, " bits and ",
       type.lanes, " lanes, expected one lane of float32, float16, bfloat16, fp8, int8, int32 or ",
       "int64");
}

Device Arguments::to_device(std::string_view name, const DLDevice& device) const {
  int type = 0;  // not read as the enum, whose range it may be past
  std::memcpy(&type, &device.device_type, sizeof(type));
  if (type == kDLCPU || type == kDLCUDAHost) return {};
  if ((type != kDLCUDA && type != kDLCUDAManaged) || device.device_id < 0) {
    fail(name, " is on DLPack device ", type, ':', device.device_id,
         ", expected the CPU or a CUDA device");
  }
  return {DeviceType::kCuda, device.device_id};
}

TensorView Arguments::view(std::string_view name, const DLTensor* tensor) const {
  const DLTensor& source = required(name, tensor);
  if (source.ndim < 0 || source.ndim > TensorView::kMaxAxes) {
    fail(name, " has ", source.ndim, " axes, expected at most ", TensorView::kMaxAxes);
  }
  const auto axes = static_cast<std::size_t>(source.ndim);
  if (axes > 0 && source.shape == nullptr) fail(name, "'s shape is NULL, expected its sizes");
  const DType dtype = to_dtype(name, source.dtype);
  const Device device = to_device(name, source.device);
  const auto* data = static_cast<const std::byte*>(source.data);
  try {
    return {data != nullptr ? data + source.byte_offset : nullptr, dtype, device,
            std::span(source.shape, axes),
            std::span(source.strides, source.strides != nullptr ? axes : 0)};
  } catch (const InvalidArgument& error) {
    fail(name, " is no valid ", error.what());
  }
}

std::optional<TensorView> Arguments::optional_view(std::string_view name,
                                                   const DLTensor* tensor) const {
  return tensor != nullptr ? std::optional(view(name, tensor)) : std::nullopt;
}

Allocator Arguments::allocator(const linfuse_allocator* pointer) const {
  if (pointer == nullptr) return allocate;
  const linfuse_allocator engine = sized("allocator", pointer);
  if (engine.allocate == nullptr || engine.release == nullptr) {
    fail("allocator has a NULL function, expected both allocate and release");
  }
  return [engine](std::size_t wanted, Device device) {
    const DLDevice where{device.type == DeviceType::kCuda ? kDLCUDA : kDLCPU, device.index};
    const std::size_t bytes = std::max<std::size_t>(wanted, 1);
    void* memory = engine.allocate(engine.context, bytes, where);
    if (memory == nullptr) {
      throw DeviceOutOfMemory("the caller's allocator refused " + std::to_string(bytes) + " bytes");
    }
    Buffer buffer(memory,
                  [=](void* ended) { engine.release(engine.context, ended, bytes, where); });
    if (reinterpret_cast<std::uintptr_t>(memory) % kAlignment != 0) {
      Arguments("allocator").fail("it gave ", memory, ", expected a multiple of ", kAlignment);
    }
    return buffer;
  };
}

void Arguments::check_size(std::string_view name, const void* data, std::size_t size,
                           std::size_t least, std::size_t known) const {
  if (size < least || size > kMaxStructBytes) {
    fail(name, " has a struct_size of ", size, ", expected its sizeof, ", known);
  }
  const auto added =
      std::span(static_cast<const std::byte*>(data), size).subspan(std::min(size, known));
  if (std::ranges::any_of(added, [](std::byte byte) { return byte != std::byte{0}; })) {
    fail(name, " sets a field that linfuse ", LINFUSE_VERSION, " does not have, expected zeros");
  }
}

}  // namespace linfuse::c_api
