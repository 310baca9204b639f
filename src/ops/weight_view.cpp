#include <algorithm>
#include <iterator>

#include "core/check.h"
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
          array(weight.zeros), array(weight.places)};
}

WeightView WeightView::dense(std::span<const TensorView> parts, Gate gate) {
  Check("weight").range("the number of matrices", std::ssize(parts), 1, kMaxParts);
  WeightView view;
  view.gate = gate;
  view.k = parts[0].sizes[1];
  view.part_count = static_cast<int>(parts.size());
  std::ranges::copy(parts, view.parts.begin());
  return view;
}

WeightView WeightView::dense(const TensorView& matrix, Gate gate) {
  return dense(std::span(&matrix, 1), gate);
}

std::int64_t WeightView::rows() const {
  std::int64_t count = 0;
  for (int part = 0; part < part_count; ++part) count += parts[part].sizes[0];
  return count;
}

}  // namespace linfuse
