#include "graph/norms.h"

#include <utility>

#include "graph/calls.h"

namespace linfuse::graph {
namespace {

/// How often each value is read other than as a call's x, and by how many calls as that.
std::vector<int> count_readers(const Program::State& program) {
  std::vector<int> readers(program.body.size());
  const auto count = [&](const std::vector<Value>& values) {
    for (const Value value : values) ++readers[value];
  };
  count(program.body.outputs);
  for (const Value value : program.leftovers) count(program.body[value].operands);
  for (const Partition& partition : program.partitions) {
    Call rest = partition.call;
    ++readers[std::exchange(rest.x.value, kNoValue)];
    count(operands_of(rest));
  }
  return readers;
}

}  // namespace

void absorb_norms(Program::State& program) {
  const Body& body = program.body;
  const std::vector<int> readers = count_readers(program);
  std::vector<bool> absorbed(body.size());
  for (Partition& partition : program.partitions) {
    Call& call = partition.call;
    const Value value = call.x.value;
    const Node& norm = body[value];
    if (!call.is_layer || norm.op != Op::kRmsNorm) continue;
    const Value place = partition.outputs.front();
    if (readers[value] > 1 || norm.epoch != body[place].epoch) {
      program.refusals.push_back(
          {value, partition.pattern,
           readers[value] > 1 ? concat(mention(body, value), " is used elsewhere")
                              : concat("a node with effects comes after ", mention(body, value))});
      continue;
    }
    call.x.value = norm.operands[0];
    call.norm_weight = norm.operands[1];
    call.norm_eps = norm.eps;
    partition.nodes.push_back(value);
    absorbed[value] = true;
  }
  std::erase_if(program.leftovers, [&](Value value) { return absorbed[value]; });
}

}  // namespace linfuse::graph
