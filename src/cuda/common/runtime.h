// The CUDA runtime, with errors as exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "core/backend.h"

namespace linfuse::cuda {

/// What the driver keeps of an SM's shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

void check(cudaError_t status, const char* action);

/// From the runtime, as linking the driver would keep the library from loading without one.
void* driver_function(const char* name);

/// Of the current context, and of no other in this process.
std::uint64_t context_id();

/// Makes a device current, and then restores the caller's context. One that is on this device
/// already, such as a green context, stays current.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  struct {
    int device = -1;
    CUcontext context = nullptr;
    CUresult (*restore)(CUcontext) = nullptr;  ///< found in advance, since a lookup may throw
  } previous_;
};

/// Lets this thread allocate, free and wait, which would otherwise break anyone's graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  /// Lets the kernel start while its predecessor runs (PDL), if the device can. Such a kernel must
  /// wait, or learn that an earlier one of its call has, before it touches the caller's memory.
  bool overlap = false;
  int cluster = 0;  ///< blocks along x, or 0 for no clusters, which need compute capability 9.0
};

/// Launches `kernel`, which takes the one argument at `params`, on the current device.
void launch_erased(const void* kernel, const LaunchShape& shape, const void* params, Stream stream);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, Stream stream) {
  launch_erased(reinterpret_cast<const void*>(kernel), shape, &params, stream);
}

}  // namespace linfuse::cuda
