#include "support/case.h"

#include <algorithm>
#include <array>

#include "ops/describe_weight.h"

namespace linfuse::test {
namespace {

constexpr std::array kGates{"none", "stacked", "interleaved"};
constexpr std::array kActivations{"none", "relu", "silu", "gelu", "gelu_tanh"};
constexpr std::array kOrders{"plain", "shuffled", "shard"};
constexpr std::array kNorms{"none", "alone", "sum_in_residual", "sum_in_x", "sum_apart"};
constexpr std::array kIds{"all_last",          "alternating",   "shuffled",     "runs",
                          "runs_then_singles", "some_negative", "all_negative", "some_bad"};

template <class T>
std::string list_text(const std::vector<T>& values) {
  constexpr std::size_t kShown = 10;
  std::string text;
  for (std::size_t index = 0; index < std::min(values.size(), kShown); ++index) {
    text += concat(index > 0 ? "," : "", values[index]);
  }
  return values.size() > kShown ? concat(text, "...(", values.size(), ")") : text;
}

std::string layout_text(const char* name, Layout layout) {
  if (layout.gap == 0 && layout.offset == 0) return "";
  return concat(' ', name, "(gap=", layout.gap, " offset=", layout.offset, ')');
}

void print_base(std::ostream& stream, const Case& c) {
  stream << ' ' << c.format << (c.zero_point ? "+zeros" : "");
  if (c.block_rows > 1) stream << " block_rows=" << c.block_rows;
  if (c.group_size > 0) {
    stream << " group=" << c.group_size << '/' << c.scale_dtype << '/'
           << kOrders.at(static_cast<int>(c.order));
  }
  if (c.inputs != Inputs::kPlain)
    stream << (c.inputs == Inputs::kQuantizedPerToken ? " dynamic" : " static");
  stream << " parts=" << c.parts << " gate=" << kGates.at(static_cast<int>(c.gate))
         << " activation=" << kActivations.at(static_cast<int>(c.activation));
  if (c.norm != Norm::kNone) {
    stream << " norm=" << kNorms.at(static_cast<int>(c.norm)) << '/' << c.norm_dtype
           << layout_text("norm", c.norm_layout);
  }
  if (c.batch_invariant) stream << " batch_invariant";
  if (c.bias) stream << " bias=" << *c.bias;
  if (c.residual_is_out) {
    stream << " residual=out";
  } else if (c.residual) {
    stream << " residual=" << *c.residual;
  }
}

}  // namespace

std::vector<std::int64_t> split(std::int64_t total, int count) {
  const std::int64_t terms = std::clamp<std::int64_t>(total, 1, count);
  std::vector<std::int64_t> sizes(terms);
  for (std::int64_t index = 0; index < terms; ++index) {
    sizes[index] = total * (index + 1) / terms - total * index / terms;
  }
  return sizes;
}

std::vector<std::int64_t> Case::slice_widths() const {
  return widths.empty() ? split(n(), slices) : widths;
}

std::ostream& operator<<(std::ostream& stream, const Case& c) {
  stream << (c.lora_only ? "add_lora " : "linear ") << c.dtype << " tokens=" << c.tokens
         << " k=" << c.k << " n=" << c.n() << " out=" << c.out_type();
  if (!c.lora_only) print_base(stream, c);
  if (c.has_pool()) {
    stream << " ranks=" << list_text(c.ranks) << " spare_rank=" << c.spare_rank
           << " widths=" << list_text(c.slice_widths()) << (c.uneven_slices ? " uneven" : "")
           << (c.adjusted ? " adjusted" : "") << (c.large_shrunk ? " large_shrunk" : "")
           << " ids=" << kIds.at(static_cast<int>(c.ids)) << '/' << c.id_dtype;
  }
  if (c.nan_token) stream << " nan_token=" << *c.nan_token;
  return stream << layout_text("x", c.x_layout) << layout_text("weight", c.weight_layout)
                << layout_text("bias", c.bias_layout) << layout_text("residual", c.residual_layout)
                << layout_text("out", c.out_layout) << layout_text("ids", c.id_layout)
                << (c.exact ? " exact" : " random") << " seed=" << c.seed;
}

}  // namespace linfuse::test
