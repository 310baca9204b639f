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

/// Calls `launch(scratch, stream)`.
template <class Launch>
void with_scratch(std::size_t bytes, Device device, const Launch& launch) {
  const StreamScratch scratch(bytes, device);
  launch(scratch.memory(), current_stream(device));
}

inline void run(const Plan& plan, Device device) {
  with_scratch(plan.scratch_bytes(), device,
               [&](Scratch scratch, Stream stream) { plan.run(scratch, stream); });
}

}  // namespace linfuse::binding
