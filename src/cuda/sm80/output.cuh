// From the sums of four neighbouring columns to the output.
#pragma once

#include "adapters/adjustment.h"
#include "core/epilogue.h"
#include "cuda/common/epilogue.cuh"
#include "cuda/sm80/token_tile.cuh"

namespace linfuse::cuda::sm80 {

class OutputColumns {
 public:
  __device__ __forceinline__ OutputColumns(const Problem& problem, int expert, int first)
      : problem_(problem),
        first_(first),
        count_(min(static_cast<int>(problem.columns()) - first, 4)) {
    if (problem.bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < 4 || problem.gated())
        bias_[i / 4][i % 4] = bias_of(problem, row(i % 4, i / 4), expert);
    }
  }

  /// `sums` has a gate's, and then its up rows'.
  __device__ __forceinline__ void write(int pair, PairAdapter adapter, Float4 (&sums)[2]) const {
    if ((adapter.flags & PairAdapter::kAdjusted) != 0) adjust(adapter.slot, sums);
    sums[0] += bias_[0];
    sums[1] += bias_[1];
    Float4 values;
    if (problem_.gated()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = apply_gate(problem_.activation, problem_.swiglu, sums[0][i], sums[1][i]);
      }
    } else {
      values = activate(problem_.activation, sums[0]);
    }
    if ((adapter.flags & PairAdapter::kBadId) != 0) values = {NAN, NAN, NAN, NAN};
    add_residual_and_store(problem_, pair, first_, count_, values);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ std::int64_t row(int column, int half) const {
    return problem_.row_of(first_ + min(column, count_ - 1), half);
  }

  /// The loop stays rolled, with the sums going round, to keep this rare case small.
  __device__ __forceinline__ void adjust(int slot, Float4 (&sums)[2]) const {
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      float sum = sums[0][0];
      if (i < 4 || problem_.gated()) {
        if (const Adjustment* own = adjustment_of(problem_, slot, row(i % 4, i / 4))) {
          sum = fmaf(own->gain, sum, own->bias);
        }
      }
      sums[0] = {sums[0][1], sums[0][2], sums[0][3], sums[1][0]};
      sums[1] = {sums[1][1], sums[1][2], sums[1][3], sum};
    }
  }

  const Problem& problem_;
  int first_;
  int count_;
  Float4 bias_[2] = {};
};

}  // namespace linfuse::cuda::sm80
