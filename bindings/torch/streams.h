// Running a call on PyTorch's current stream, with scratch from its allocator.
#pragma once

#include "convert.h"

namespace linfuse::binding {

Stream current_stream(Device device);

/// Once it ends, PyTorch reuses the memory only for later work on the current stream.
class StreamScratch {
 public:
  StreamScratch(std::size_t bytes, Device device);
  StreamScratch(const StreamScratch&) = delete;
  StreamScratch& operator=(const StreamScratch&) = delete;
  ~StreamScratch();

  [[nodiscard]] Scratch memory() const { return memory_; }

 private:
  Scratch memory_;
  Optional tensor_;  ///< holds the memory, unless that comes straight from the CUDA allocator
};

inline void run(const Plan& plan, Device device) {
  const StreamScratch scratch(plan.scratch_bytes(), device);
  plan.run(scratch.memory(), current_stream(device));
}

}  // namespace linfuse::binding
