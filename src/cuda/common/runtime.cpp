#include "cuda/common/runtime.h"

#include <cudaTypedefs.h>

#include <map>
#include <utility>

#include "core/check.h"

namespace linfuse::cuda {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kOverlapCapability = 90;

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "querying the device");
  return value;
}

DeviceInfo read_device(int index) {
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                         attribute(cudaDevAttrComputeCapabilityMinor, index);
  if (capability < kOldestCapability) {
    throw DeviceError(concat("CUDA device ", index, " has compute capability ", capability / 10,
                             '.', capability % 10, ", and linfuse needs 8.0 or later"));
  }
  DeviceInfo device{.type = DeviceType::kCuda,
                    .processors = attribute(cudaDevAttrMultiProcessorCount, index),
                    .capability = capability,
                    .max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index)};
#ifdef LINFUSE_HOPPER_AS
  device.capability = LINFUSE_HOPPER_AS;
  device.max_shared_bytes = (LINFUSE_HOPPER_AS == 80 ? 163 : 99) << 10;
#endif
  return device;
}

/// Lifts a kernel's shared memory to the device's limit. One carve-out for all of our kernels lets
/// them share an SM.
void allow_shared_memory(const void* kernel) {
  int index = 0;
  check(cudaGetDevice(&index), "finding the current device");
  constexpr const char* kAction = "raising a kernel's shared memory";
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             query_device(index).max_shared_bytes),
        kAction);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        kAction);
}

/// Readies a kernel for the current context, once, and returns whether its code there has the waits
/// of an overlapped launch. Code compiled from an older card's PTX has none.
bool prepare(const void* kernel, bool uses_shared_memory) {
  thread_local std::map<std::pair<const void*, std::uint64_t>, bool> prepared;
  const std::pair key{kernel, context_id()};
  auto found = prepared.find(key);
  if (found == prepared.end()) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    if (uses_shared_memory) allow_shared_memory(kernel);
    found = prepared.insert({key, attributes.ptxVersion >= kOverlapCapability}).first;
  }
  return found->second;
}

std::string version_text(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

std::string driver_problem() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return concat("this build of linfuse needs an NVIDIA driver for CUDA ",
                version_text(CUDART_VERSION / 1000 * 1000), " or later, and ",
                version == 0 ? "finds none" : "the one here is for " + version_text(version),
                "; update the driver, or use the CPU");
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not again by a later call
  if (status == cudaErrorInsufficientDriver) throw DeviceError(driver_problem());
  const std::string message =
      concat("CUDA failed while ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw DeviceOutOfMemory(message);
  throw DeviceError(message);
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "finding a function of the driver");
  if (function == nullptr) throw DeviceError(concat("the CUDA driver lacks ", name));
  return function;
}

std::uint64_t context_id() {
  static const auto get = reinterpret_cast<PFN_cuCtxGetId_v12000>(driver_function("cuCtxGetId"));
  unsigned long long id = 0;
  if (get(nullptr, &id) != CUDA_SUCCESS) throw DeviceError("CUDA has no current context");
  return id;
}

DeviceScope::DeviceScope(int index) {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current device");
  static const auto get_context =
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  static const auto set_context =
      reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
  CUcontext context = nullptr;
  get_context(&context);
  // A new thread has no context until it selects a device, and the driver's own calls need one.
  if (current == index && context != nullptr) return;
  check(cudaSetDevice(index), "selecting a device");
  if (current != index) previous_ = {current, context, set_context};
}

DeviceScope::~DeviceScope() {
  if (previous_.device < 0) return;
  cudaSetDevice(previous_.device);
  previous_.restore(previous_.context);
}

DeviceInfo query_device(int index) {
  thread_local std::map<int, DeviceInfo> known;
  auto found = known.find(index);
  if (found == known.end()) found = known.emplace(index, read_device(index)).first;
  return found->second;
}

Buffer allocate(std::size_t bytes, int index) {
  const DeviceScope scope(index);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating");
  return {memory, [](void* ended) {
            const RelaxedCapture relaxed;
            cudaFree(ended);
          }};
}

void start_copy(void* destination, const void* source, std::size_t bytes, int index,
                Stream stream) {
  const DeviceScope scope(index);
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault,
                        static_cast<cudaStream_t>(stream)),
        "copying");
}

void* address_of_pinned(const void* memory, int index) {
  const DeviceScope scope(index);
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory), "asking whether memory is pinned");
  return attributes.type == cudaMemoryTypeHost ? attributes.devicePointer : nullptr;
}

void synchronize(int index, Stream stream) {
  const DeviceScope scope(index);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
}

void launch_erased(const void* kernel, const LaunchShape& shape, const void* params,
                   Stream stream) {
  const bool can_overlap = prepare(kernel, shape.shared_bytes > 0);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.overlap && can_overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace linfuse::cuda
