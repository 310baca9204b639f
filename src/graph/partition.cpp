// The partitioner. It goes from the outputs to the inputs, so that a chain is matched at its end.
// A match is a tree in which only the root is used outside, so no partition is part of a cycle.
#include <algorithm>
#include <optional>
#include <set>

#include "graph/calls.h"
#include "graph/norms.h"
#include "graph/siblings.h"
#include "graph/target.h"

namespace linfuse::graph {
namespace {

constexpr Check kCheck{"partition"};

std::span<const PatternEntry> patterns_of(Target target) {
  switch (target) {
    case Target::kNative: return native_patterns();
    case Target::kCublas: return cublas_patterns();
    case Target::kNone: return {};
  }
  kCheck.fail("target is ", static_cast<int>(target), ", expected a Target");
}

/// How often each value is an output, or an operand of a node that matters.
std::vector<int> count_uses(const Body& body) {
  std::vector<int> uses(body.size());
  for (const Value value : body.outputs) ++uses[value];
  for (Value value = body.size() - 1; value >= 0; --value) {
    if (uses[value] == 0 && !body[value].has_effects) continue;
    for (const Value operand : body[value].operands) ++uses[operand];
  }
  return uses;
}

class Partitioner {
 public:
  explicit Partitioner(Program::State& program)
      : program_(program), body_(program.body), uses_(count_uses(body_)), needed_(body_.size()) {}

  void run() {
    need(body_.outputs);
    for (Value value = body_.size() - 1; value >= 0; --value) {
      const Node& node = body_[value];
      if (node.is_source() || !(needed_[value] || node.has_effects)) continue;
      if (std::optional<Partition> partition = partition_at(value)) {
        need(operands_of(partition->call));
        program_.partitions.push_back(std::move(*partition));
      } else {
        need(node.operands);
        program_.leftovers.push_back(value);
      }
    }
    std::ranges::reverse(program_.partitions);
    std::ranges::reverse(program_.leftovers);
  }

 private:
  struct RefusedMatch {
    Refusal refusal;
    std::vector<Value> nodes;
  };

  void need(const std::vector<Value>& values) {
    for (const Value value : values) needed_[value] = true;
  }

  void check_contained(const Match& match) const {
    for (const Value value : std::span(match.nodes).subspan(1)) {
      if (uses_[value] > 1) refuse_match(mention(body_, value), " is used elsewhere");
      if (body_[value].epoch != body_[match.root()].epoch) {
        refuse_match("a node with effects comes after ", mention(body_, value));
      }
    }
  }

  std::optional<Partition> partition_at(Value root) {
    std::optional<Partition> found;
    std::vector<RefusedMatch> refused;
    for (const PatternEntry& entry : patterns_of(program_.options.target)) {
      const std::string name(entry.name);
      const auto accept = [&](const Match& match) {
        try {
          check_contained(match);
          found = {name, match.nodes, {},
                   {},   {root},      entry.rules({body_, program_.options, match})};
        } catch (const InvalidArgument& reason) {
          refused.push_back({{root, name, reason.what()}, match.nodes});
        }
        return found.has_value();
      };
      if (entry.pattern.search(body_, root, accept)) break;
    }
    report(refused, found);
    return found;
  }

  /// Keeps each pattern's first reason. If a match was taken, only what would have gone further.
  void report(const std::vector<RefusedMatch>& refused, const std::optional<Partition>& found) {
    std::string_view last_pattern;
    std::set<std::string_view> reasons;
    for (const RefusedMatch& match : refused) {
      const auto covers = [&](Value value) { return std::ranges::count(match.nodes, value) > 0; };
      const bool same_again = found && match.refusal.pattern == found->pattern &&
                              match.nodes.size() == found->nodes.size();
      if (match.refusal.pattern == last_pattern || same_again ||
          (found && !std::ranges::all_of(found->nodes, covers))) {
        continue;
      }
      last_pattern = match.refusal.pattern;
      if (reasons.insert(match.refusal.reason).second) program_.refusals.push_back(match.refusal);
    }
  }

  Program::State& program_;
  const Body& body_;
  std::vector<int> uses_;
  std::vector<bool> needed_;
};

/// Gives a reason to each node that follows a partition and has none yet.
void explain_followers(Program::State& program) {
  const Body& body = program.body;
  std::vector<bool> fused(body.size());
  std::vector<bool> explained(body.size());
  for (const Partition& partition : program.partitions) {
    for (const Value value : partition.outputs) fused[value] = true;
  }
  for (const Refusal& refusal : program.refusals) explained[refusal.node] = true;
  for (const Value value : program.leftovers) {
    const Node& node = body[value];
    const bool never_follows =
        node.op == Op::kOpaque || node.op == Op::kTranspose || node.op == Op::kRmsNorm;
    if (explained[value] || never_follows) continue;
    if (std::ranges::any_of(node.operands, [&](Value operand) { return fused[operand]; })) {
      program.refusals.push_back({value, "", "no pattern has this step in this place"});
    }
  }
  std::ranges::stable_sort(program.refusals, {}, &Refusal::node);
}

void list_steps(Program::State& program) {
  for (Partition& partition : program.partitions) {
    std::ranges::sort(partition.nodes);
    for (const Value value : operands_of(partition.call)) {
      (is_bound(program.body, program.options, value) ? partition.constants : partition.inputs)
          .push_back(value);
    }
    program.steps.push_back({partition.outputs.front(), &partition});
  }
  const auto middle = std::ssize(program.steps);
  for (const Value value : program.leftovers) program.steps.push_back({value});
  std::ranges::inplace_merge(program.steps, program.steps.begin() + middle, {}, &Step::node);
}

}  // namespace

Program::Program(const Graph& graph, const PartitionOptions& options) {
  if (graph.body_->outputs.empty()) kCheck.fail("the graph has no output, expected at least one");
  const auto program = std::make_shared<State>(State{*graph.body_, options});
  Partitioner(*program).run();
  merge_siblings(program->body, program->partitions, program->refusals);
  absorb_norms(*program);
  explain_followers(*program);
  list_steps(*program);
  state_ = program;
}

const std::vector<Partition>& Program::partitions() const { return state_->partitions; }
const std::vector<Refusal>& Program::refusals() const { return state_->refusals; }
const std::vector<Value>& Program::leftovers() const { return state_->leftovers; }

}  // namespace linfuse::graph
