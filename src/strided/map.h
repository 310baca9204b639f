// The one element-wise operation, for copies, casts and whatever a product leaves to do.
#pragma once

#include "linfuse/linear.h"
#include "linfuse/tensor.h"

namespace linfuse::elementwise {

/// out = activation((in - zero) · scale · second_scale + addend), for any dtypes and strides. It is
/// exact if all are integers, and otherwise works in fp32 and rounds once. An operand with null
/// data is left out. Each broadcasts to `out`, and may be `out` itself.
struct Map {
  TensorView out;
  TensorView in;
  TensorView zero;
  TensorView scale;
  TensorView second_scale;
  TensorView addend;
  Activation activation = Activation::kNone;
};

/// Launches on the device of `out`, and checks nothing.
void run(Map map, Stream stream);

inline void copy(const TensorView& source, const TensorView& destination, Stream stream) {
  run({.out = destination, .in = source}, stream);
}

}  // namespace linfuse::elementwise
