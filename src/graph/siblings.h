// Layers that read one input, such as q, k and v, as one call.
#pragma once

#include <vector>

#include "graph/body.h"
#include "linfuse/program.h"

namespace linfuse::graph {

/// `partitions` are in the order of their outputs, and stay so.
void merge_siblings(const Body& body, std::vector<Partition>& partitions,
                    std::vector<Refusal>& refusals);

}  // namespace linfuse::graph
