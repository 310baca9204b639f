// CUDA graphs of our own launches.
#pragma once

#include <functional>
#include <memory>

#include "linfuse/tensor.h"

namespace linfuse::cuda {

using Launch = std::function<void(Stream)>;

bool is_capturing(int device, Stream stream);

/// Records what `launch` puts on a stream, without running it, and returns its replay.
Launch capture(int device, const Launch& launch);

/// Orders the users of some memory, whichever streams they are on. Its end waits for the last.
class Turns {
 public:
  explicit Turns(int device);

  void take(Stream stream, const Launch& launch) const;

 private:
  int device_ = 0;
  std::shared_ptr<void> event_;
};

}  // namespace linfuse::cuda
