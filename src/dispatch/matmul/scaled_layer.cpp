// An 8-bit matmul as a call of the W8A8 layer, whose kernels apply both scales, the bias and the
// activation to their sums.
#include "dispatch/matmul/as_layer.h"
#include "dispatch/matmul/kernels.h"

namespace linfuse::cuda {
namespace {

/// The scales of a matrix's rows, which lie along `axis` of `scale`, as a column.
Rows column_of(const TensorView& scale, int axis) {
  return {scale.data, scale.strides[axis], DType::kFloat32};
}

Problem eight_bit_layer(const MatmulProblem& p) {
  Problem layer = layer_of(p);
  layer.base = {layer.x, column_of(p.scale_a, 0)};
  // The kernels are compiled for a type of x, which is the one that they write fastest.
  layer.x = {nullptr, p.k(), p.out.dtype == DType::kFloat16 ? p.out.dtype : DType::kBFloat16};
  WeightData& weight = layer.weight;
  weight.format = p.a.dtype == DType::kInt8 ? Format::kInt8 : Format::kFp8;
  weight.scales = column_of(p.scale_b, 1);
  weight.quantizes_inputs = weight.borrowed = weight.unsettled = true;
  weight.fast_accum = p.fast_accum;
  return layer;
}

Offer offer(const MatmulProblem& p, const DeviceInfo& device) {
  if (p.a.dtype != p.b.dtype || (p.a.dtype != DType::kInt8 && p.a.dtype != DType::kFloat8E4M3)) {
    return refuse("needs both inputs in int8, or both in e4m3");
  }
  if (!is_floating(p.out.dtype) || (p.bias.data != nullptr && !is_floating(p.bias.dtype))) {
    return refuse("needs a floating-point out and bias");
  }
  if (const char* reason = unlike_a_layer(p)) return refuse(reason);
  const Problem layer = eight_bit_layer(p);
  if (p.k() % 16 != 0 || !layer.base.values.aligned_to(16)) {
    return refuse("needs rows of whole, aligned pieces of 16 bytes");
  }
  return offer_as(layer, device);
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& tiling,
         void* scratch, Stream stream) {
  tiling.layer->run(eight_bit_layer(problem), device, tiling, scratch, stream);
}

}  // namespace

const MatmulKernel kMatmulAsScaledLayer{"cuda_scaled_layer", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
