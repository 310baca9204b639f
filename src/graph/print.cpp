// Graphs and programs as text and as Graphviz.
#include <array>
#include <sstream>

#include "core/activation.h"
#include "graph/program_state.h"

namespace linfuse::graph {
namespace {

constexpr std::array kOpNames{"input",      "constant", "matmul",     "transpose",
                              "add",        "multiply", "activation", "cast",
                              "dequantize", "rms_norm", "opaque"};

std::string label_of(const Node& node) {
  if (node.op == Op::kActivation) return name_of(node.activation);
  const char* op = kOpNames.at(static_cast<int>(node.op));
  return node.name.empty() ? op : concat(op, ' ', node.name);
}

std::string list_of(const std::vector<Value>& values) {
  std::string text;
  for (const Value value : values) text += concat(text.empty() ? "%" : ", %", value);
  return text;
}

std::string line_of(const Body& body, Value value) {
  const Node& node = body[value];
  std::string arguments = list_of(node.operands);
  if (node.op == Op::kTranspose)
    arguments += concat(", axes ", node.axis, " and ", node.other_axis);
  if (node.op == Op::kDequantize) arguments += concat(", axis ", node.axis);
  if (node.op == Op::kRmsNorm) arguments += concat(", eps ", node.eps);
  return concat('%', value, " = ", label_of(node), node.is_source() ? "" : "(" + arguments + ")",
                " : ", node.type, '\n');
}

std::string quoted_label(const std::string& text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') result += '\\';
    result += c == '\n' ? 'n' : c;
  }
  return result + '"';
}

std::string graphviz_of(const Body& body, const std::vector<Partition>& partitions) {
  std::ostringstream out;
  out << "digraph linfuse {\n  node [shape=box];\n";
  for (Value value = 0; value < body.size(); ++value) {
    const Node& node = body[value];
    out << "  n" << value
        << " [label=" << quoted_label(concat('%', value, ' ', label_of(node), '\n', node.type))
        << (node.is_source() ? ", shape=ellipse" : "") << "];\n";
    for (const Value operand : node.operands) out << "  n" << operand << " -> n" << value << ";\n";
  }
  for (const Value value : body.outputs) out << "  n" << value << " [peripheries=2];\n";
  for (const Partition& partition : partitions) {
    out << "  subgraph cluster_" << partition.outputs.front()
        << " { label=" << quoted_label(partition.pattern) << ';';
    for (const Value value : partition.nodes) out << " n" << value << ';';
    out << " }\n";
  }
  return out.str() + "}\n";
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Axis& axis) {
  return axis.is_symbolic() ? stream << axis.symbol : stream << axis.size;
}

std::ostream& operator<<(std::ostream& stream, const Type& type) {
  stream << type.dtype << '[';
  for (const Axis& axis : type.shape) stream << (&axis == type.shape.data() ? "" : ", ") << axis;
  return stream << ']';
}

std::string mention(const Body& body, Value value) {
  return concat('%', value, " (", label_of(body[value]), ')');
}

std::string Graph::text() const {
  std::string text;
  for (Value value = 0; value < body_->size(); ++value) text += line_of(*body_, value);
  return text + "return " + list_of(body_->outputs) + '\n';
}

std::string Graph::graphviz() const { return graphviz_of(*body_, {}); }

std::string Program::text() const {
  const Body& body = state_->body;
  std::string text;
  for (Value value = 0; value < body.size(); ++value) {
    if (body[value].is_source()) text += line_of(body, value);
  }
  for (const auto& [node, partition] : state_->steps) {
    if (partition == nullptr) {
      text += line_of(body, node);
      continue;
    }
    text += concat(list_of(partition->outputs), " = ", partition->pattern, '(',
                   list_of(partition->inputs), ')', partition->constants.empty() ? "" : " with ",
                   list_of(partition->constants), " {\n");
    for (const Value value : partition->nodes) text += "  " + line_of(body, value);
    text += "}\n";
  }
  text += "return " + list_of(body.outputs) + '\n';
  for (const auto& [node, pattern, reason] : state_->refusals) {
    text += concat("# ", mention(body, node), " is not fused", pattern.empty() ? "" : " as ",
                   pattern, ": ", reason, '\n');
  }
  return text;
}

std::string Program::graphviz() const { return graphviz_of(state_->body, state_->partitions); }

}  // namespace linfuse::graph
