// A program at one set of sizes and addresses, as a list of launches.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/buffer_pool.h"
#include "graph/constants.h"

namespace linfuse::graph {

using Sizes = std::map<std::string, std::int64_t>;

/// A contiguous view with no data.
TensorView bound_shape(const Type& type, const Sizes& sizes, Device device);

struct Schedule {
  struct Launch {
    std::function<void(Stream)> run;
    bool opaque = false;
  };

  std::vector<Launch> launches;
  /// Where the launches leave the results.
  std::vector<TensorView> outputs;
};

struct ScheduleRequest {
  const Program::State& program;
  const Constants& constants;
  const Sizes& sizes;
  std::span<const TensorView> inputs;
  /// Empty, or where to leave each result if a step can write it there.
  std::span<const TensorView> destinations;
};

/// Validates every call, and launches nothing. The schedule points into `pool`.
Schedule make_schedule(const ScheduleRequest& request, BufferPool& pool);

}  // namespace linfuse::graph
