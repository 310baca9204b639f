// Trees of operations to look for in a graph, and the search for them.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "graph/body.h"

namespace linfuse::graph {

/// What a matched value is to the call.
enum class Role : std::uint8_t {
  kNone,
  kX,
  kWeight,
  kTranspose,
  kProduct,
  kBias,
  kLoraX,
  kLoraA,
  kLoraB,
  kLoraScale,
  kScale,
  kSecondScale,
  kDequantize,
  kActivation,
  kResidual,
  kCount,
};

struct Match {
  /// A gated layer has two branches, and everything else one.
  static constexpr int kBranches = 2;

  Match() {
    for (auto& branch : roles) branch.fill(kNoValue);
  }

  [[nodiscard]] Value operator()(Role role, int branch = 0) const {
    return roles[branch][static_cast<int>(role)];
  }
  [[nodiscard]] bool has(Role role, int branch = 0) const {
    return (*this)(role, branch) != kNoValue;
  }
  [[nodiscard]] Value root() const { return nodes.front(); }

  /// Those that a partition would replace.
  std::vector<Value> nodes;
  std::array<std::array<Value, static_cast<int>(Role::kCount)>, kBranches> roles{};
};

class Pattern {
 public:
  using Step = std::function<Pattern(const Pattern&)>;
  using Test = bool (*)(const Body&, Value);

  /// Any value that passes `test`. It stays outside the match.
  static Pattern any(Role role, Test test = nullptr);
  /// A node whose leading operands match these: in either order, for a sum or a product of
  /// elements.
  static Pattern node(Op op, std::vector<Pattern> operands, Role role = Role::kNone);
  /// Of one kind, or with kNone of any.
  static Pattern activation(const Pattern& x, Activation kind = Activation::kNone);
  /// In order of preference.
  static Pattern either(std::vector<Pattern> choices);
  /// `x` followed by any of `steps`, in their order.
  static Pattern followed_by_any(Pattern x, const std::vector<Step>& steps);
  /// `x`, with its roles in the second branch.
  static Pattern second(const Pattern& x);

  /// Offers `accept` each way of matching at `root`, until it takes one.
  bool search(const Body& body, Value root, const std::function<bool(const Match&)>& accept) const;

 private:
  struct Tree;
  class Search;

  explicit Pattern(Tree tree);

  std::shared_ptr<const Tree> tree_;
};

inline Pattern operator+(const Pattern& a, const Pattern& b) {
  return Pattern::node(Op::kAdd, {a, b});
}
inline Pattern operator*(const Pattern& a, const Pattern& b) {
  return Pattern::node(Op::kMultiply, {a, b});
}

}  // namespace linfuse::graph
