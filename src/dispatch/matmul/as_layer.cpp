#include "dispatch/matmul/as_layer.h"

#include "dispatch/matmul/kernels.h"
#include "strided/staging.h"

namespace linfuse {

Problem layer_of(const TensorView& a, const TensorView& b, const TensorView& out) {
  const auto rows = [](const TensorView& matrix) {
    return Rows{matrix.data, matrix.strides[0], matrix.dtype};
  };
  const Rows weight = rows(b);
  return {
      .device = out.device,
      .tokens = row_count(a),
      .k = column_count(a),
      .n = row_count(b),
      .x = rows(a),
      .weight = {.part_count = 1, .parts = {{weight.row(0), weight.stride_bytes(), row_count(b)}}},
      .out = rows(out)};
}

const char* unlike_a_layer(const MatmulProblem& p) {
  if (p.out.axes > 2) return "takes no batch";
  if (!staging::has_plain_rows(p.a) || !staging::has_plain_rows(p.b)) {
    return "needs K to be the contiguous axis of a and of b";
  }
  if (!staging::has_plain_rows(p.out) ||
      (p.bias.data != nullptr && p.n() > 1 && p.bias.strides[1] != 1)) {
    return "needs contiguous rows of out, and a contiguous bias";
  }
  return nullptr;
}

Problem layer_of(const MatmulProblem& p) {
  Problem layer = layer_of(p.a, p.b, p.out);
  layer.bias = {p.bias.data, p.n(), p.bias.dtype};
  layer.activation = p.activation;
  return layer;
}

Offer offer_as(const Problem& layer, const DeviceInfo& device) {
  Choice choice = remembered_taker(layer, device);
  if (choice.kernel == nullptr) return refuse("has no kernel for this size on this device");
  choice.tiling.layer = choice.kernel;
  return {.tiling = choice.tiling, .scratch_bytes = choice.scratch_bytes};
}

namespace {

Offer offer(const MatmulProblem& p, const DeviceInfo& device) {
  if (!is_floating(p.a.dtype) || !is_floating(p.out.dtype) || p.scaled()) {
    return refuse("takes neither 8-bit types nor scales");
  }
  if (p.allow_tf32 && p.a.dtype == DType::kFloat32 && device.type == DeviceType::kCuda) {
    return refuse("never uses TF32");
  }
  if (const char* reason = unlike_a_layer(p)) return refuse(reason);
  return offer_as(layer_of(p), device);
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& tiling,
         void* scratch, Stream stream) {
  tiling.layer->run(layer_of(problem), device, tiling, scratch, stream);
}

bool falls_back(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& tiling) {
  const auto of_layer = tiling.layer->falls_back;
  return of_layer != nullptr && of_layer(layer_of(problem), device, tiling);
}

}  // namespace

const MatmulKernel cpu::kMatmulAsLayer{"cpu_layer", DeviceType::kCpu, offer, run};
const MatmulKernel cuda::kMatmulAsLayer{"cuda_layer", DeviceType::kCuda, offer, run, falls_back};

}  // namespace linfuse
