// One device as the tests drive it, so that the same test runs on the CPU and on a GPU.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "linfuse/linfuse.h"

namespace linfuse::test {

/// Everything is ordered on one stream. `upload` and `download` wait for it.
class Backend {
 public:
  /// Null if this build or machine has no such device.
  static Backend* find(DeviceType type);

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] Device device() const { return device_; }
  /// This device's kernels, or those of them named in the variable LINFUSE_TEST_KERNELS.
  [[nodiscard]] std::vector<std::string_view> kernels() const;
  /// Recycled memory that holds garbage, aligned to 256 bytes.
  Buffer take(std::size_t bytes);
  /// Recycled memory with NaN on both sides, so that reading past it shows in the result.
  Allocator fenced_allocator();

  [[nodiscard]] virtual Stream stream() const = 0;
  virtual void fill(void* destination, int byte, std::size_t bytes) = 0;
  virtual void upload(void* destination, const void* source, std::size_t bytes) = 0;
  virtual void download(void* destination, const void* source, std::size_t bytes) = 0;
  /// Returns a function that repeats what `launch` puts on the stream: on a GPU, a CUDA graph.
  virtual std::function<void()> capture(const std::function<void()>& launch) = 0;

 protected:
  explicit Backend(Device device) : device_(device) {}

 private:
  Device device_;
  std::mutex spare_mutex_;
  std::map<std::size_t, std::vector<Buffer>> spare_;
};

Backend* find_cuda_backend();

}  // namespace linfuse::test
