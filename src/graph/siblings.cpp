#include "graph/siblings.h"

#include <algorithm>
#include <map>

#include "graph/calls.h"

namespace linfuse::graph {
namespace {

constexpr const char* kPattern = "sibling_layers";

bool can_have_siblings(const Call& call) {
  return call.is_layer && !call.gated && call.residual == kNoValue;
}

/// Empty if `later` can join `first`, and run in its place.
std::string objection(const Body& body, const Partition& first, const Partition& later) {
  const Value place = first.outputs.front();
  const Node& output = body[later.outputs.front()];
  const auto quantized = [](const Call& call) {
    return call.branches.front().weight_scale != kNoValue;
  };
  if (first.call.activation != later.call.activation ||
      body[place].type.dtype != output.type.dtype ||
      quantized(first.call) != quantized(later.call)) {
    return concat("its activation, dtype or format is not that of ", mention(body, place));
  }
  if (first.outputs.size() == WeightView::kMaxParts) {
    return concat("one call takes at most ", WeightView::kMaxParts, " weights");
  }
  if (body[place].epoch != output.epoch) {
    return concat("a node with effects lies between it and ", mention(body, place));
  }
  const auto has_fixed_width = [&](Value value) {
    const Axis& width = body[value].type.shape.back();
    return width.size > 0;
  };
  if (!has_fixed_width(place) || !has_fixed_width(later.outputs.front())) {
    return "the widths are not both fixed and above 0";
  }
  // This is also what rules out a cycle: nothing before that place depends on it.
  for (const Value operand : operands_of(later.call)) {
    if (operand >= place && !body[operand].is_source()) {
      return concat(mention(body, operand), " is not ready before ", mention(body, place));
    }
  }
  return {};
}

}  // namespace

void merge_siblings(const Body& body, std::vector<Partition>& partitions,
                    std::vector<Refusal>& refusals) {
  // A few of the latest groups on each input, so that the time stays linear.
  constexpr std::size_t kOpenGroups = 4;
  std::map<Value, std::vector<std::size_t>> groups;
  std::vector<Partition> merged;
  for (Partition& partition : partitions) {
    if (!can_have_siblings(partition.call)) {
      merged.push_back(std::move(partition));
      continue;
    }
    std::vector<std::size_t>& open = groups[partition.call.x.value];
    std::string reason;
    const auto found = std::ranges::find_if(open, [&](std::size_t index) {
      reason = objection(body, merged[index], partition);
      return reason.empty();
    });
    if (found != open.end()) {
      Partition& group = merged[*found];
      group.pattern = kPattern;
      group.nodes.insert(group.nodes.end(), partition.nodes.begin(), partition.nodes.end());
      group.outputs.push_back(partition.outputs.front());
      group.call.branches.push_back(partition.call.branches.front());
      continue;
    }
    if (!reason.empty()) refusals.push_back({partition.outputs.front(), kPattern, reason});
    if (open.size() == kOpenGroups) open.erase(open.begin());
    open.push_back(merged.size());
    merged.push_back(std::move(partition));
  }
  partitions = std::move(merged);
}

}  // namespace linfuse::graph
