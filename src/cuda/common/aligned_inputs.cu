#include "cuda/common/aligned_inputs.h"
#include "cuda/common/grid.cuh"

namespace linfuse::cuda {
namespace {

struct CopyParams {
  Rows source;
  Rows destination;
  std::int64_t rows;
  std::int64_t columns;
};

__global__ void copy_kernel(const CopyParams params) {
  for_each_element(
      params.rows, params.destination.stride, [&](std::int64_t row, std::int64_t column) {
        params.destination.store(row, column,
                                 column < params.columns ? params.source.load(row, column) : 0.0F);
      });
}

}  // namespace

AlignedInputs::AlignedInputs(const Problem& problem, bool needed, ScratchCarver& carver) {
  if (!needed) return;
  const std::int64_t stride = round_up(problem.k, 8);
  rows_ = {carver.take<std::uint16_t>(problem.tokens * stride), stride, problem.x.dtype};
}

Problem AlignedInputs::fill(Problem problem, Stream stream) const {
  if (rows_.data == nullptr) return problem;
  launch(copy_kernel, plain_shape(problem.tokens * problem.k),
         CopyParams{problem.x, rows_, problem.tokens, problem.k}, stream);
  problem.x = rows_;
  return problem;
}

}  // namespace linfuse::cuda
