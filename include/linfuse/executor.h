// Runs a program on its device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "linfuse/program.h"

namespace linfuse::graph {

struct ExecutorOptions {
  /// On a GPU, how many bound shapes keep a captured CUDA graph and its buffers. The least recently
  /// used one makes room. With 0, nothing is captured.
  int cuda_graphs = 0;
  Stream stream = nullptr;  ///< on which constants are packed
  /// A run without a capture frees its buffers as it returns, so freeing must be ordered after the
  /// work on that run's stream. The default waits for the device, and so is refused for a run that
  /// is part of the caller's own capture.
  Allocator allocator = allocate;
};

/// Experimental. Several threads may use one executor, on any streams.
class Executor {
 public:
  struct Statistics {
    std::int64_t captures = 0;
    std::int64_t replays = 0;  ///< runs that found their capture made
    std::int64_t cached = 0;
    std::size_t packed_bytes = 0;  ///< constants that it packed, or brought to the device
    std::size_t buffer_bytes = 0;  ///< intermediates and scratch of the latest run
  };

  LINFUSE_API explicit Executor(const Program& program, ExecutorOptions options = {});
  LINFUSE_API Executor(Executor&& other) noexcept;
  LINFUSE_API Executor& operator=(Executor&& other) noexcept;
  LINFUSE_API ~Executor();

  /// Views with no data, in the shapes that these inputs give the results.
  [[nodiscard]] LINFUSE_API std::vector<TensorView> output_shapes(
      std::span<const TensorView> inputs) const;

  /// Checks everything before it writes anything. Weights are read in place, so a capture is for
  /// their addresses too; it works on copies of the other inputs.
  LINFUSE_API void run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                       Stream stream = nullptr);

  [[nodiscard]] LINFUSE_API Statistics statistics() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace linfuse::graph
