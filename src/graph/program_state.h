// What a Program holds.
#pragma once

#include <vector>

#include "graph/body.h"
#include "linfuse/program.h"

namespace linfuse::graph {

/// A partition, or else a leftover node.
struct Step {
  Value node;  ///< the partition's first output
  const Partition* partition = nullptr;
};

struct Program::State {
  Body body;
  PartitionOptions options;
  std::vector<Partition> partitions;
  std::vector<Refusal> refusals;
  std::vector<Value> leftovers;
  /// In an order in which they can run.
  std::vector<Step> steps;
};

inline bool is_bound(const Body& body, const PartitionOptions& options, Value value) {
  return options.bind_constants && body[value].op == Op::kConstant;
}

}  // namespace linfuse::graph
