// What a Graph holds.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "core/check.h"
#include "linfuse/graph.h"

namespace linfuse::graph {

enum class Op : std::uint8_t {
  kInput,
  kConstant,
  kMatmul,
  kTranspose,
  kAdd,
  kMultiply,
  kActivation,
  kCast,
  kDequantize,  ///< of codes, a scale and perhaps a zero point
  kRmsNorm,     ///< of x and a weight
  kOpaque,
};

struct Node {
  Op op;
  Type type;
  std::vector<Value> operands;  ///< all are earlier nodes
  std::string name;
  Activation activation = Activation::kNone;
  int axis = 0;  ///< from the front; the lower one of a transposition
  int other_axis = 0;
  float eps = 0.0F;
  TensorView data;
  Buffer owner;
  OpaqueFunction function;
  bool has_effects = false;
  /// How many nodes with effects come before it.
  int epoch = 0;

  [[nodiscard]] int axes() const { return static_cast<int>(type.shape.size()); }
  [[nodiscard]] bool is_source() const { return op == Op::kInput || op == Op::kConstant; }
  [[nodiscard]] bool swaps_last_axes() const {
    return op == Op::kTranspose && axis == axes() - 2 && other_axis == axes() - 1;
  }
};

struct Body {
  std::vector<Node> nodes;
  std::vector<Value> inputs;
  std::vector<Value> outputs;

  [[nodiscard]] const Node& operator[](Value value) const { return nodes[value]; }
  [[nodiscard]] Value size() const { return static_cast<Value>(nodes.size()); }
};

std::ostream& operator<<(std::ostream& stream, const Axis& axis);
/// "float16[tokens, 64]"
std::ostream& operator<<(std::ostream& stream, const Type& type);
/// "%7 (add)"
std::string mention(const Body& body, Value value);

}  // namespace linfuse::graph
