// What the portable code needs from a device.
#pragma once

#include <cstddef>

#include "linfuse/error.h"
#include "linfuse/memory.h"
#include "linfuse/tensor.h"

namespace linfuse {

/// All that planning may know about a device, so that tests can plan for one they don't have.
struct DeviceInfo {
  DeviceType type = DeviceType::kCpu;
  int processors = 1;        ///< CPU threads or SMs
  int capability = 0;        ///< 90 for compute capability 9.0
  int max_shared_bytes = 0;  ///< per block

  bool operator==(const DeviceInfo&) const = default;
};

DeviceInfo query_device(Device device);

/// Copies from the host, in stream order. The source must last until `synchronize`.
void start_upload(void* destination, Device device, const void* source, std::size_t bytes,
                  Stream stream);
void synchronize(Device device, Stream stream);

/// Copies from the host and waits until the bytes have arrived.
void upload(void* destination, Device device, const void* source, std::size_t bytes, Stream stream);

/// A tensor made readable on the host: itself if it is there already, otherwise a copy.
class HostTensor {
 public:
  HostTensor(const TensorView& tensor, Stream stream);

  [[nodiscard]] const TensorView& view() const { return view_; }
  /// An element of a matrix of any dtype.
  [[nodiscard]] float at(std::int64_t row, std::int64_t column) const;

 private:
  Buffer copy_;
  TensorView view_;
};

}  // namespace linfuse
