// Names a call in a profiler's timeline.
#pragma once

#include <string_view>

namespace linfuse {

/// An NVTX range in the domain "linfuse". Without a profiler, or without CUDA, it does nothing.
class ProfilerRange {
 public:
  /// Reads "operation", or "operation: kernel".
  explicit ProfilerRange(std::string_view operation, std::string_view kernel = {});
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace linfuse
