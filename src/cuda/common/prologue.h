// What comes between the caller's x and a kernel: the residual add and RMSNorm, an aligned copy,
// and the form that the base product reads, which is quantised or in a weight's own order.
#pragma once

#include "core/problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

/// W8A8 in groups keeps its scales as [group][token]. Each 16 tokens lie in the order of the tensor
/// cores' sums, so that a thread's four are neighbours.
LINFUSE_SHARED constexpr std::int64_t scale_place(std::int64_t token) {
  return (token & ~std::int64_t{14}) | (token & 6) << 1 | (token & 8) >> 2;
}

/// A mainloop may read the scales of so many tokens from any multiple of 16.
inline constexpr int kScaleOverhang = 256;

/// Room for W8A8's codes and scales of x.
BaseInputs carve_codes(const Problem& problem, ScratchCarver& carver);

/// Whether x is not in whole, aligned pieces of 16 bytes.
inline bool needs_aligning(const Problem& problem) {
  return problem.k % 8 != 0 || !problem.x.aligned_to(16);
}

class Prologue {
 public:
  /// The norm needs no asking for.
  struct Wanted {
    /// A copy of x in whole, aligned pieces of 16 bytes, padded with zeros.
    bool copy = false;
    /// The problem's `base`. If that is not x itself, x must be in such pieces, or be copied.
    bool base = false;
  };

  Prologue(const Problem& problem, Wanted wanted, ScratchCarver& carver);

  /// Whether the base product needs other values than x's, or another order.
  static bool rewrites(const WeightData& weight) {
    return weight.places != nullptr || (weight.quantizes_inputs && !weight.borrowed);
  }

  /// The problem that is left after `run`, which has no norm.
  [[nodiscard]] Problem rest_of(Problem problem) const;
  /// Launches what is needed, which may be nothing, and returns the rest.
  [[nodiscard]] Problem run(const Problem& problem, Stream stream) const;

  /// Whether the rest reads the caller's x, and needs only its codes from here.
  [[nodiscard]] bool only_quantizes() const { return quantizes_ && !writes_x_; }
  /// For such a prologue. It runs beside the launch before, which must let it start only once x is
  /// there, and it ends after that.
  void run_beside(const Problem& problem, Stream stream) const;

 private:
  bool has_base_;
  bool quantizes_;
  bool reorders_;
  /// Whether the norm or the copy takes a launch of its own, which reads any type and alignment.
  bool by_element_;
  bool writes_x_;
  Rows x_;
  BaseInputs base_;
};

}  // namespace linfuse::cuda
