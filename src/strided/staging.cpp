#include "strided/staging.h"

#include "strided/map.h"

namespace linfuse::staging {

bool has_plain_rows(const TensorView& tensor) {
  return tensor.strides[tensor.axes - 1] == 1 &&
         tensor.strides[tensor.axes - 2] >= column_count(tensor);
}

Block::Block(ScratchCarver& carver, const TensorView& like, DType dtype, std::int64_t row_multiple,
             std::int64_t column_multiple)
    : padded_(like) {
  padded_.dtype = dtype;
  padded_.sizes[like.axes - 2] = round_up(row_count(like), row_multiple);
  padded_.sizes[like.axes - 1] = round_up(column_count(like), column_multiple);
  std::int64_t elements = 1;
  for (int axis = like.axes - 1; axis >= 0; --axis) {
    if (axis + 2 < like.axes && like.strides[axis] == 0) continue;
    padded_.strides[axis] = elements;
    elements *= padded_.sizes[axis];
  }
  bytes_ = elements * size_of(dtype);
  padded_.data = carver.take<std::byte>(elements * size_of(dtype));
  view_ = padded_;
  view_.sizes = like.sizes;
}

void Block::fill(const TensorView& source, Stream stream) const {
  TensorView from = source;
  TensorView to = view_;
  for (int axis = 0; axis + 2 < to.axes; ++axis) {
    if (to.strides[axis] == 0) from.sizes[axis] = to.sizes[axis] = 1;
  }
  elementwise::copy(from, to, stream);
}

bool has_epilogue(const MatmulProblem& problem) {
  return problem.scaled() || problem.bias.data != nullptr ||
         problem.activation != Activation::kNone;
}

void finish(const MatmulProblem& problem, const TensorView& sums, Stream stream) {
  if (sums.data == problem.out.data && !has_epilogue(problem)) return;
  elementwise::run({.out = problem.out,
                    .in = sums,
                    .scale = problem.scale_a,
                    .second_scale = problem.scale_b,
                    .addend = problem.bias,
                    .activation = problem.activation},
                   stream);
}

}  // namespace linfuse::staging
