// The memory of one schedule. A buffer whose lease has ended serves a later step.
#pragma once

#include <map>
#include <vector>

#include "core/portable.h"
#include "linfuse/memory.h"

namespace linfuse::graph {

class BufferPool {
 public:
  BufferPool(Allocator allocator, Device device)
      : allocator_(std::move(allocator)), device_(device) {}

  /// The memory stays the pool's, which must outlive the lease.
  Buffer lease(std::size_t bytes) {
    bytes = round_up(bytes + 1, kGranule);
    // A small value that lives long would keep a large buffer from the steps that need one.
    const auto spare = spare_.lower_bound(bytes);
    void* memory = nullptr;
    if (spare != spare_.end() && spare->first <= kLoosestFit * bytes) {
      std::tie(bytes, memory) = *spare;
      spare_.erase(spare);
    } else {
      memory = buffers_.emplace_back(allocator_(bytes, device_)).get();
      bytes_ += bytes;
    }
    return {memory, [this, bytes](void* ended) { spare_.emplace(bytes, ended); }};
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  static constexpr std::size_t kGranule = 256;
  static constexpr std::size_t kLoosestFit = 4;

  Allocator allocator_;
  Device device_;
  std::vector<Buffer> buffers_;
  std::multimap<std::size_t, void*> spare_;
  std::size_t bytes_ = 0;
};

}  // namespace linfuse::graph
