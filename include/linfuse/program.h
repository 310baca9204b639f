// A graph cut into partitions, each of which is one call of `linear` or `matmul`.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "linfuse/graph.h"

namespace linfuse::graph {

enum class Target : std::uint8_t {
  kNative,  ///< whatever the planner can run
  kCublas,  ///< the decisions of TVM's cuBLAS offload
  kNone,    ///< no partitions
};

struct PartitionOptions {
  Target target = Target::kNative;
  Device device;
  /// Keeps constants inside partitions, where weights are packed. Otherwise they are like inputs.
  bool bind_constants = true;
  Stream stream = nullptr;  ///< on which small constants are read
};

/// A factor of a product: `value`, or that with its last two axes swapped.
struct Operand {
  Value value = kNoValue;
  bool transposed = false;
};

/// x · weight + bias + lora_scale · (x · lora_a) · lora_b
struct Branch {
  Operand weight;
  /// If there is a scale, `weight` holds constant int8 codes.
  Value weight_scale = kNoValue;
  Value weight_zero = kNoValue;
  Value bias = kNoValue;
  Operand lora_a;
  Operand lora_b;
  float lora_scale = 1.0F;
};

/// A partition's arguments, for a front end that makes the call itself.
struct Call {
  bool is_layer = false;  ///< `linear`, not `matmul`
  Operand x;
  /// A gate and an up; or one for each output.
  std::vector<Branch> branches;
  bool gated = false;
  Activation activation = Activation::kNone;
  Value residual = kNoValue;
  Value scale_a = kNoValue;
  Value scale_b = kNoValue;
  Value norm_weight = kNoValue;  ///< of an RMSNorm of x
  float norm_eps = 0.0F;
};

struct Partition {
  std::string pattern;
  std::vector<Value> nodes;      ///< those that it replaces
  std::vector<Value> inputs;     ///< what it is given at run time
  std::vector<Value> constants;  ///< those that are bound into it
  std::vector<Value> outputs;    ///< it runs in the place of the first
  Call call;
};

struct Refusal {
  Value node;
  std::string pattern;  ///< empty if none has the node's form
  std::string reason;
};

/// Immutable, and unaffected by later changes to the graph. Copies share their state.
class Program {
 public:
  LINFUSE_API explicit Program(const Graph& graph, const PartitionOptions& options = {});

  /// All three are in the order of the graph.
  [[nodiscard]] LINFUSE_API const std::vector<Partition>& partitions() const;
  [[nodiscard]] LINFUSE_API const std::vector<Refusal>& refusals() const;
  /// The nodes that still run by themselves.
  [[nodiscard]] LINFUSE_API const std::vector<Value>& leftovers() const;

  [[nodiscard]] LINFUSE_API std::string text() const;
  [[nodiscard]] LINFUSE_API std::string graphviz() const;

  struct State;

 private:
  friend class Executor;

  std::shared_ptr<const State> state_;
};

}  // namespace linfuse::graph
