// The ops that describe this build.
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "convert.h"
#include "errors.h"

namespace linfuse::binding {
namespace {

using Strings = std::vector<std::string>;

Strings kernel_names_op() {
  const std::vector<std::string_view> names = kernel_names();
  return {names.begin(), names.end()};
}

/// Names and values, alternating.
Strings build_info_op() {
  Strings fields;
  for (const auto& [name, value] : build_info()) fields.insert(fields.end(), {name, value});
  return fields;
}

/// The names, and each of the other fields of FormatDescription as a list.
std::tuple<Strings, Ints, Ints, Ints, Ints, Ints, Ints> formats_op() {
  std::tuple<Strings, Ints, Ints, Ints, Ints, Ints, Ints> table;
  auto& [names, bits, code_dtypes, zero_points, quantizes_inputs, group_sizes, scales] = table;
  for (const FormatDescription& format : formats()) {
    names.emplace_back(format.name);
    bits.push_back(format.bits);
    code_dtypes.push_back(static_cast<int>(format.code_dtype));
    zero_points.push_back(format.zero_points ? 1 : 0);
    quantizes_inputs.push_back(format.quantizes_inputs ? 1 : 0);
    group_sizes.push_back(format.group_size);
    scales.push_back(static_cast<int>(format.scales));
  }
  return table;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("kernel_names() -> str[]");
  m.def("build_info() -> str[]");
  m.def("formats() -> (str[], int[], int[], int[], int[], int[], int[])");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("kernel_names", LINFUSE_BOX(&kernel_names_op));
  m.impl("build_info", LINFUSE_BOX(&build_info_op));
  m.impl("formats", LINFUSE_BOX(&formats_op));
}

}  // namespace linfuse::binding
