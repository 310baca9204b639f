// The steps around a product that a kernel cannot take as it comes: copies of its operands in a
// form that it can, and the epilogue over its raw sums.
#pragma once

#include <cstdint>

#include "core/matmul_problem.h"
#include "core/scratch.h"

namespace linfuse::staging {

/// Whether each matrix has contiguous rows that do not overlap.
bool has_plain_rows(const TensorView& tensor);

/// A tensor of `like`'s shape in scratch. Each matrix is row-major, and has room for its rows and
/// columns to be rounded up to `row_multiple` and `column_multiple`. Batch axes along which `like`
/// repeats take no room.
class Block {
 public:
  Block(ScratchCarver& carver, const TensorView& like, DType dtype, std::int64_t row_multiple = 1,
        std::int64_t column_multiple = 1);

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] const TensorView& padded() const { return padded_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// Copies and converts `source`, which is the `like` above. It leaves the padding as it was.
  void fill(const TensorView& source, Stream stream) const;

 private:
  TensorView view_;
  TensorView padded_;
  std::size_t bytes_;
};

/// Whether there is anything to do but to store the sums.
bool has_epilogue(const MatmulProblem& problem);

/// Writes the result, from `sums` in the shape of `out`, which may be `out` itself.
void finish(const MatmulProblem& problem, const TensorView& sums, Stream stream);

}  // namespace linfuse::staging
