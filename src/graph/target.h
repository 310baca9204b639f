// A target is a table of patterns, each with the rules by which a match becomes a call.
#pragma once

#include <span>
#include <string_view>
#include <utility>

#include "graph/pattern.h"
#include "graph/program_state.h"

namespace linfuse::graph {

/// One match under consideration. Its rules throw InvalidArgument with their reason to refuse it.
struct Candidate {
  const Body& body;
  const PartitionOptions& options;
  const Match& match;

  [[nodiscard]] const Node& operator[](Role role) const { return body[match(role)]; }
  [[nodiscard]] const Type& result() const { return body[match.root()].type; }
};

template <class... Parts>
[[noreturn]] void refuse_match(const Parts&... parts) {
  throw InvalidArgument(concat(parts...));
}

struct PatternEntry {
  std::string_view name;
  Pattern pattern;
  Call (*rules)(const Candidate&);
};

/// Earlier entries have priority.
std::span<const PatternEntry> native_patterns();
std::span<const PatternEntry> cublas_patterns();

/// Refuses a match whose last step would broadcast the product, or whose steps round on the way to
/// a narrower type than its operands have. A call rounds only at its end.
void check_shape_and_rounding(const Candidate& candidate);

/// x, the weight, the bias and the activation, as far as the match has them.
Call product_call(const Candidate& candidate);

/// Makes `scale` the call's scale_a or scale_b, whichever its shape allows.
void add_scale(const Candidate& candidate, Value scale, Call& call);

/// The scale of a matched `dequantize` of the product.
Value dequantize_scale(const Candidate& candidate);

}  // namespace linfuse::graph
