// How one launch of a call tells the next that the kernel before them both has ended.
//
// A kernel can wait only for its own predecessor, and the GEMM must not wait for the shrink's end
// before it reads x. If the shrink released it only after waiting, its launch and set-up would add
// to every call. So the shrink arms a word, releases the GEMM, waits, and then raises the word.
// In `add_lora`, the stream kernel does the same for the finish kernel, which reads the ids.
#pragma once

#include <cstdint>

namespace linfuse::cuda {

/// Calls take turns with a few words of the library's own, as scratch may still be in use by the
/// kernel before. Each call's two values are its own, so it can tell when another stream's call has
/// overwritten its word.
struct GoSignal {
  std::uint64_t* word = nullptr;  ///< null for no signal
  std::uint64_t armed = 0;

  /// For one call. The device must be current.
  static GoSignal make();
};

}  // namespace linfuse::cuda
