#include "matmul/as_layer.h"

#include "matmul/kernels.h"
#include "matmul/staging.h"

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

namespace {

Offer offer(const MatmulProblem& p, const DeviceInfo& device) {
  if (!is_floating(p.a.dtype) || !is_floating(p.out.dtype) || p.scaled()) {
    return refuse("takes neither 8-bit types nor scales");
  }
  if (p.allow_tf32 && p.a.dtype == DType::kFloat32 && device.type == DeviceType::kCuda) {
    return refuse("never uses TF32");
  }
  if (const char* reason = unlike_a_layer(p)) return refuse(reason);
  const Choice choice = choose(kCheckMatmul, layer_of(p), device);
  return {.tiling = choice.tiling, .scratch_bytes = choice.scratch_bytes};
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const Problem layer = layer_of(problem);
  const Choice choice = choose(kCheckMatmul, layer, device);
  choice.kernel->run(layer, device, choice.tiling, scratch, stream);
}

}  // namespace

const MatmulKernel cpu::kMatmulAsLayer{"cpu_layer", DeviceType::kCpu, offer, run};
const MatmulKernel cuda::kMatmulAsLayer{"cuda_layer", DeviceType::kCuda, offer, run};

}  // namespace linfuse
