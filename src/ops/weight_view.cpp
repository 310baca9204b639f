#include <algorithm>
#include <iterator>

#include "core/check.h"
#include "core/strided.h"
#include "linfuse/weight.h"

namespace linfuse {

Seal::Seal(const WeightView& weight, Facts facts) : arrays_(arrays_of(weight)), facts_(facts) {}

std::optional<Seal::Facts> Seal::facts(const WeightView& weight) const {
  return arrays_of(weight) == arrays_ ? facts_ : std::nullopt;
}

Seal::Arrays Seal::arrays_of(const WeightView& weight) {
  const auto array = [](const std::optional<TensorView>& tensor) {
    return tensor ? Array{tensor->data, tensor->dtype} : Array{};
  };
  return {Array{weight.parts[0].data, weight.parts[0].dtype}, array(weight.scales),
          array(weight.zeros), array(weight.places), array(weight.global_scales)};
}

WeightView WeightView::dense(std::span<const TensorView> parts, Gate gate) {
  Check("weight").range("the number of matrices", std::ssize(parts), 1, kMaxParts);
  WeightView view;
  view.gate = gate;
  view.k = parts[0].sizes[parts[0].axes == 3 ? 2 : 1];
  view.part_count = static_cast<int>(parts.size());
  std::ranges::copy(parts, view.parts.begin());
  return view;
}

WeightView WeightView::dense(const TensorView& matrix, Gate gate) {
  return dense(std::span(&matrix, 1), gate);
}

std::int64_t WeightView::rows() const {
  if (experts()) return parts[0].sizes[1];
  std::int64_t count = 0;
  for (int part = 0; part < part_count; ++part) count += parts[part].sizes[0];
  return count;
}

std::optional<std::int64_t> WeightView::experts() const {
  return part_count == 1 && parts[0].axes == 3 ? std::optional(parts[0].sizes[0]) : std::nullopt;
}

WeightView WeightView::expert(std::int64_t index) const {
  constexpr Check check{"WeightView.expert"};
  if (!experts()) check.fail("weight has shape ", shape_text(parts[0]), ", expected [E, N, K]");
  check.range("index", index, 0, parts[0].sizes[0] - 1);
  const auto select = [&](TensorView& array) {
    if (array.axes == 0 || array.sizes[0] != parts[0].sizes[0]) {
      check.fail("weight is not a packed weight, expected the result of pack");
    }
    if (array.elements() > 0) {
      array.data =
          static_cast<std::byte*>(array.data) + index * array.strides[0] * size_of(array.dtype);
    }
    array = without_axis(array, 0);
  };
  WeightView one = *this;
  select(one.parts[0]);
  for (auto* array : {&one.scales, &one.zeros, &one.places, &one.global_scales}) {
    if (*array) select(**array);
  }
  const std::optional<Seal::Facts> facts = seal.facts(*this);
  one.seal = facts ? Seal(one, *facts) : Seal();
  return one;
}

}  // namespace linfuse
