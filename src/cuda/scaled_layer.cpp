// An 8-bit matmul as a call of the W8A8 layer, whose kernels apply both scales, the bias and the
// activation to their sums.
#include <optional>

#include "cuda/cublaslt/matmul.h"
#include "cuda/kernels.h"
#include "matmul/as_layer.h"
#include "matmul/kernels.h"

namespace linfuse::cuda {
namespace {

/// With scales by row, cuBLASLt works in pairs of 128 × 128 tiles. Where those fill the card it
/// measures up to 13% faster, and elsewhere up to twice as slow. With `fast_accum` it is also up
/// to 6% slower on a long K, or on a large weight that few tokens read.
bool suits_cublaslt(const MatmulProblem& p, const DeviceInfo& device) {
  constexpr int kTile = 128;
  constexpr int kLargeSide = 8192;
  if (p.fast_accum && (p.k() >= kLargeSide || (p.n() >= kLargeSide && p.m() <= 2 * kTile))) {
    return false;
  }
  const std::int64_t tiles = 2 * ceil_div(p.m(), 2 * kTile) * ceil_div(p.n(), kTile);
  const std::int64_t rounds = ceil_div(tiles, device.processors);
  const double fill = static_cast<double>(p.m()) * static_cast<double>(p.n()) /
                      static_cast<double>(rounds * device.processors * kTile * kTile);
  return fill >= (rounds == 1 ? 0.7 : 0.83) && is_one_cublaslt_launch(p, device);
}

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

struct Taker {
  const Kernel* kernel;
  Offer offer;
};

/// Only these kernels read a borrowed weight.
std::optional<Taker> find_taker(const Problem& layer, const DeviceInfo& device) {
  for (const Kernel* kernel : {&kDecodeDeep, &kDecodeWide,
#ifdef LINFUSE_WITH_HOPPER
                               &kWgmma
#endif
       }) {
    const Offer offer = kernel->offer(layer, device);
    if (offer.refusal == nullptr && offer.deferral == nullptr) return Taker{kernel, offer};
  }
  return std::nullopt;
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
  std::optional<Taker> taker = find_taker(layer, device);
  if (!taker) return refuse("has no kernel for this size on this device");
  if (suits_cublaslt(p, device)) {
    taker->offer.deferral = "leaves a large product to cuBLASLt if that fuses its epilogue";
  }
  return taker->offer;
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& tiling,
         void* scratch, Stream stream) {
  const Problem layer = eight_bit_layer(problem);
  if (const std::optional<Taker> taker = find_taker(layer, device)) {
    taker->kernel->run(layer, device, tiling, scratch, stream);
  }
}

}  // namespace

const MatmulKernel kMatmulAsScaledLayer{"cuda_scaled_layer", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
