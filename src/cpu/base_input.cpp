#include "cpu/base_input.h"

#include <algorithm>
#include <cmath>

#include "quant/codes.h"

namespace linfuse::cpu {

float input_scale(const Problem& problem, std::int64_t token) {
  if (problem.weight.input_scale > 0) return problem.weight.input_scale;
  float largest = 0.0F;
  for (std::int64_t k = 0; k < problem.k; ++k) {
    largest = std::max(largest, std::fabs(problem.x.load(token, k)));
  }
  return symmetric_scale(problem.weight.format, largest);
}

float write_base_input(const Problem& problem, std::int64_t token, float* values) {
  const WeightData& weight = problem.weight;
  const Rows x = problem.x;  // a local, which the stores cannot alias
  if (!weight.quantizes_inputs) {
    std::fill_n(values, weight.place_count, 0.0F);
    for (std::int64_t k = 0; k < problem.k; ++k) values[weight.places[k]] = x.load(token, k);
    return 1.0F;
  }
  const Format format = weight.format;
  const float scale = input_scale(problem, token);
  for (std::int64_t k = 0; k < problem.k; ++k) {
    values[k] = nearest_code(format, x.load(token, k) / scale);
  }
  return scale;
}

}  // namespace linfuse::cpu
