// The form in which the base product reads x: quantised for W8A8, or in a weight's own order.
#pragma once

#include "core/problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

class BaseInputScratch {
 public:
  BaseInputScratch(const Problem& problem, ScratchCarver& carver);

  /// Whether the base product needs another x than the caller's.
  static bool is_needed(const Problem& problem) {
    const WeightData& weight = problem.weight;
    return weight.places != nullptr || (weight.quantizes_inputs && !weight.borrowed);
  }

  /// Returns `problem` with its `base`, and launches what fills that. x has whole pieces of 16
  /// bytes, padded with zeros.
  [[nodiscard]] Problem fill(Problem problem, Stream stream) const;

 private:
  BaseInputs inputs_;
};

}  // namespace linfuse::cuda
