#include "graph/pattern.h"

#include <algorithm>
#include <utility>

namespace linfuse::graph {

struct Pattern::Tree {
  enum class Kind : std::uint8_t { kAny, kNode, kEither, kSecond };

  Kind kind;
  std::vector<Pattern> children;
  Role role = Role::kNone;
  Op op = Op::kInput;
  Activation activation = Activation::kNone;
  Test test = nullptr;
};

/// Backtracking: each part of a pattern is matched with the rest of the search as its `next`.
class Pattern::Search {
 public:
  using Next = std::function<bool()>;

  explicit Search(const Body& body) : body_(body) {}

  [[nodiscard]] const Match& match() const { return match_; }

  // NOLINTBEGIN(misc-no-recursion): as deep as a pattern, whatever the graph
  bool visit(const Pattern& pattern, Value value, int branch, const Next& next) {
    const Tree& tree = *pattern.tree_;
    if (tree.kind == Tree::Kind::kSecond) return visit(tree.children[0], value, 1, next);
    if (tree.kind == Tree::Kind::kEither) {
      return std::ranges::any_of(
          tree.children, [&](const Pattern& choice) { return visit(choice, value, branch, next); });
    }
    if (tree.test != nullptr && !tree.test(body_, value)) return false;
    Value& slot = match_.roles[branch][static_cast<int>(tree.role)];
    const Value before = std::exchange(slot, value);
    if (tree.kind == Tree::Kind::kAny ? next() : visit_node(tree, value, branch, next)) return true;
    slot = before;
    return false;
  }

 private:
  bool visit_node(const Tree& tree, Value value, int branch, const Next& next) {
    const Node& node = body_[value];
    if (node.op != tree.op) return false;
    if (tree.activation != Activation::kNone && tree.activation != node.activation) return false;
    const auto in_order = [&](int first, int second) {
      return visit(tree.children[0], node.operands[first], branch, [&] {
        return tree.children.size() == 1
                   ? next()
                   : visit(tree.children[1], node.operands[second], branch, next);
      });
    };
    match_.nodes.push_back(value);
    const bool commutes = node.op == Op::kAdd || node.op == Op::kMultiply;
    if (in_order(0, 1) || (commutes && in_order(1, 0))) return true;
    match_.nodes.pop_back();
    return false;
  }
  // NOLINTEND(misc-no-recursion)

  const Body& body_;
  Match match_;
};

Pattern::Pattern(Tree tree) : tree_(std::make_shared<Tree>(std::move(tree))) {}

Pattern Pattern::any(Role role, Test test) {
  return Pattern({.kind = Tree::Kind::kAny, .role = role, .test = test});
}

Pattern Pattern::node(Op op, std::vector<Pattern> operands, Role role) {
  return Pattern({Tree::Kind::kNode, std::move(operands), role, op});
}

Pattern Pattern::activation(const Pattern& x, Activation kind) {
  return Pattern({Tree::Kind::kNode, {x}, Role::kActivation, Op::kActivation, kind});
}

Pattern Pattern::either(std::vector<Pattern> choices) {
  return Pattern({Tree::Kind::kEither, std::move(choices)});
}

Pattern Pattern::followed_by_any(Pattern x, const std::vector<Step>& steps) {
  // The shorter choice comes first, as it gives the root to an earlier, more particular step: an
  // addend is tried as a bias before it is taken for a residual.
  for (const Step& step : steps) x = either({x, step(x)});
  return x;
}

Pattern Pattern::second(const Pattern& x) { return Pattern({Tree::Kind::kSecond, {x}}); }

bool Pattern::search(const Body& body, Value root,
                     const std::function<bool(const Match&)>& accept) const {
  Search search(body);
  return search.visit(*this, root, 0, [&] { return accept(search.match()); });
}

}  // namespace linfuse::graph
