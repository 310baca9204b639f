// The ops that partition a graph and run it. python/linfuse/graph is their public face.
#include <torch/csrc/stable/library.h>

#include <string>

#include "convert.h"
#include "errors.h"
#include "handles.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

using graph::Executor;
using graph::Program;
using Programs = Handles<Program>;
using Executors = Handles<Executor>;
using Strings = std::vector<std::string>;

Ints ints_of(const std::vector<graph::Value>& values) { return {values.begin(), values.end()}; }

/// `cuda_index` is negative for the CPU.
Device device_at(std::int64_t cuda_index) {
  return cuda_index < 0 ? Device{} : Device{DeviceType::kCuda, static_cast<int>(cuda_index)};
}

/// Returns the handle, the number of partitions and the leftovers.
std::tuple<std::int64_t, std::int64_t, Ints> create_op(std::int64_t graph, std::int64_t target,
                                                       std::int64_t cuda_index,
                                                       bool bind_constants) {
  const Device device = device_at(cuda_index);
  const auto program =
      std::make_shared<Program>(*Handles<graph::Graph>::find(graph),
                                graph::PartitionOptions{static_cast<graph::Target>(target), device,
                                                        bind_constants, current_stream(device)});
  return {Programs::add(program), std::ssize(program->partitions()), ints_of(program->leftovers())};
}

void destroy_op(std::int64_t program) { Programs::remove(program); }

std::tuple<std::string, Ints, Ints, Ints, Ints> partition_op(std::int64_t program,
                                                             std::int64_t index) {
  const graph::Partition partition = Programs::find(program)->partitions().at(index);
  return {partition.pattern, ints_of(partition.nodes), ints_of(partition.inputs),
          ints_of(partition.constants), ints_of(partition.outputs)};
}

/// The integers of a partition's Call, its eps, the integers of each branch, and the LoRA scales.
std::tuple<Ints, double, Ints, std::vector<double>> call_op(std::int64_t program,
                                                            std::int64_t index) {
  const graph::Call call = Programs::find(program)->partitions().at(index).call;
  const auto flag = [](bool value) { return value ? 1 : 0; };
  Ints branches;
  std::vector<double> scales;
  for (const graph::Branch& b : call.branches) {
    branches.insert(branches.end(),
                    {b.weight.value, flag(b.weight.transposed), b.bias, b.lora_a.value,
                     flag(b.lora_a.transposed), b.lora_b.value, flag(b.lora_b.transposed)});
    scales.push_back(b.lora_scale);
  }
  return {{flag(call.is_layer), call.x.value, flag(call.x.transposed), flag(call.gated),
           static_cast<int>(call.activation), call.residual, call.scale_a, call.scale_b,
           call.norm_weight},
          call.norm_eps,
          branches,
          scales};
}

std::tuple<Ints, Strings, Strings> refusals_op(std::int64_t handle) {
  const std::shared_ptr<Program> program = Programs::find(handle);
  Ints nodes;
  Strings patterns;
  Strings reasons;
  for (const graph::Refusal& refusal : program->refusals()) {
    nodes.push_back(refusal.node);
    patterns.push_back(refusal.pattern);
    reasons.push_back(refusal.reason);
  }
  return {nodes, patterns, reasons};
}

std::string text_op(std::int64_t handle, bool graphviz) {
  const std::shared_ptr<Program> program = Programs::find(handle);
  return graphviz ? program->graphviz() : program->text();
}

std::int64_t executor_create_op(std::int64_t program, std::int64_t cuda_graphs,
                                std::int64_t cuda_index) {
  return Executors::add(std::make_shared<Executor>(
      *Programs::find(program),
      graph::ExecutorOptions{
          static_cast<int>(std::clamp<std::int64_t>(cuda_graphs, INT32_MIN, INT32_MAX)),
          current_stream(device_at(cuda_index)), allocate_tensor}));
}

void executor_destroy_op(std::int64_t executor) { Executors::remove(executor); }

std::vector<Tensor> executor_run_op(std::int64_t handle, const std::vector<Tensor>& tensors) {
  const std::shared_ptr<Executor> executor = Executors::find(handle);
  const Arguments arguments("Executor");
  std::vector<TensorView> inputs;
  inputs.reserve(tensors.size());
  for (const Tensor& tensor : tensors) inputs.push_back(arguments.view("an input", tensor));
  std::vector<TensorView> outputs = executor->output_shapes(inputs);
  std::vector<Tensor> results;
  for (TensorView& output : outputs) {
    results.push_back(empty({output.sizes.data(), static_cast<std::size_t>(output.axes)},
                            output.dtype, output.device));
    output.data = results.back().data_ptr();
  }
  executor->run(inputs, outputs, current_stream(outputs.front().device));
  return results;
}

Ints executor_statistics_op(std::int64_t executor) {
  const Executor::Statistics s = Executors::find(executor)->statistics();
  return {s.captures, s.replays, s.cached, static_cast<std::int64_t>(s.packed_bytes),
          static_cast<std::int64_t>(s.buffer_bytes)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def(
      "program_create(int graph, int target, int cuda_index, bool bind_constants) -> "
      "(int, int, int[])");
  m.def("program_destroy(int program) -> ()");
  m.def("program_partition(int program, int index) -> (str, int[], int[], int[], int[])");
  m.def("program_call(int program, int index) -> (int[], float, int[], float[])");
  m.def("program_refusals(int program) -> (int[], str[], str[])");
  m.def("program_text(int program, bool graphviz) -> str");
  m.def("executor_create(int program, int cuda_graphs, int cuda_index) -> int");
  m.def("executor_destroy(int executor) -> ()");
  m.def("executor_run(int executor, Tensor[] inputs) -> Tensor[]");
  m.def("executor_statistics(int executor) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("program_create", LINFUSE_BOX(&create_op));
  m.impl("program_destroy", LINFUSE_BOX(&destroy_op));
  m.impl("program_partition", LINFUSE_BOX(&partition_op));
  m.impl("program_call", LINFUSE_BOX(&call_op));
  m.impl("program_refusals", LINFUSE_BOX(&refusals_op));
  m.impl("program_text", LINFUSE_BOX(&text_op));
  m.impl("executor_create", LINFUSE_BOX(&executor_create_op));
  m.impl("executor_destroy", LINFUSE_BOX(&executor_destroy_op));
  m.impl("executor_run", LINFUSE_BOX(&executor_run_op));
  m.impl("executor_statistics", LINFUSE_BOX(&executor_statistics_op));
}

}  // namespace linfuse::binding
