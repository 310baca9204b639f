#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace linfuse {

/// Lays arrays out in a call's scratch. A kernel carves once with no memory to learn the size, and
/// again with the caller's, so the two cannot disagree.
class ScratchCarver {
 public:
  static constexpr std::size_t kAlignment = 256;  // what cuBLASLt asks of its workspace

  /// What to ask of a caller, whose pointer may have to be aligned first.
  static constexpr std::size_t with_slack(std::size_t bytes) {
    return bytes > 0 ? bytes + kAlignment : 0;
  }

  explicit ScratchCarver(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::size_t offset = bytes_;
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  std::size_t bytes_ = 0;
};

}  // namespace linfuse
