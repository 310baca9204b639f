#include "cpu/base_input.h"

#include <algorithm>
#include <cmath>

#include "cpu/targets.h"
#include "formats/codes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/base_input.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// Writes a token's int8 codes, and zeros up to a whole vector. Returns their scale.
float quantize_to_int8(const Problem& problem, std::int64_t token, float* values) {
  widen(problem.x, token, {0, problem.k}, values);
  float scale = problem.weight.input_scale;
  if (scale == 0.0F) {
    Vec largest = zeros();
    for (std::int64_t k = 0; k < problem.k; k += kLanes) {
      largest = hn::Max(largest, hn::Abs(load(values + k)));
    }
    scale = symmetric_scale(Format::kInt8, hn::GetLane(hn::MaxOfLanes(Floats(), largest)));
  }
  bool has_nan = false;
  for (std::int64_t k = 0; k < problem.k; k += kLanes) {
    const Vec steps = load(values + k) / splat(scale);
    const auto is_nan = hn::IsNaN(steps);
    has_nan |= !hn::AllFalse(Floats(), is_nan);
    const Vec clamped = hn::Clamp(hn::IfThenZeroElse(is_nan, steps), splat(-128), splat(127));
    store(hn::Round(clamped), values + k);
  }
  return has_nan ? NAN : scale;
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {

HWY_EXPORT(quantize_to_int8);

float input_scale(const Problem& problem, std::int64_t token, Range inputs) {
  if (problem.weight.input_scale > 0) return problem.weight.input_scale;
  float largest = 0.0F;
  for (std::int64_t k = inputs.begin; k < inputs.end; ++k) {
    largest = std::max(largest, std::fabs(problem.x.load(token, k)));
  }
  return symmetric_scale(problem.weight.format, largest);
}

float write_base_input(const Problem& problem, std::int64_t token, float* values) {
  const WeightData& weight = problem.weight;
  if (has_integer_product(weight)) {
    return HWY_DYNAMIC_DISPATCH(quantize_to_int8)(problem, token, values);
  }
  const Rows x = problem.x;  // a local, which the stores cannot alias
  if (!weight.quantizes_inputs) {
    std::fill_n(values, weight.place_count, 0.0F);
    for (std::int64_t k = 0; k < problem.k; ++k) values[weight.places[k]] = x.load(token, k);
    return 1.0F;
  }
  const std::int64_t span = weight.input_span(problem.k);
  float scale = 1.0F;
  for (std::int64_t first = 0; first < problem.k; first += span) {
    const Range inputs = Range{0, problem.k}.piece(first, span);
    scale = input_scale(problem, token, inputs);
    const float factor = weight.grouped() ? scale : 1.0F;
    for (std::int64_t k = first; k < inputs.end; ++k) {
      values[k] = nearest_code(weight.format, x.load(token, k) / scale) * factor;
    }
  }
  return weight.grouped() ? 1.0F : scale;
}

}  // namespace linfuse::cpu
#endif
