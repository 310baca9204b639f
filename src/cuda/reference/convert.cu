#include "cuda/common/epilogue.cuh"
#include "cuda/common/grid.cuh"
#include "cuda/reference/convert.h"
#include "cuda/reference/input_scale.cuh"
#include "formats/dequantization.h"
#include "formats/weight_element.h"

namespace linfuse::cuda {
namespace {

/// A thread writes this many neighbours, to spread the cost of finding their row.
constexpr int kRun = 16;

__global__ void dequantize_kernel(const __grid_constant__ Dequantization job) {
  for_each_element(job.n, ceil_div(job.k, kRun), [&](std::int64_t index, std::int64_t run) {
    const WeightRow row(job.weight, job.dense_dtype, index);
#pragma unroll
    for (int quad = 0; quad < kRun; quad += 4) {
      const std::int64_t k = run * kRun + quad;
      const int count = static_cast<int>(std::min<std::int64_t>(job.k - k, 4));
      Float4 values;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = i < count ? row.unscaled(k + i) * row.scale() : 0.0F;
      Quad(job.out, index, k, count).store(values);
    }
  });
}

struct InputParams {
  Problem problem;
  QuantizedInputs inputs;
  Rows products;
};

__global__ void quantize_inputs_kernel(const __grid_constant__ InputParams params) {
  const Problem& problem = params.problem;
  for_each_element<32>(problem.tokens, 1, [&](std::int64_t token, std::int64_t /*column*/) {
    const bool grouped = problem.weight.grouped();
    for_each_code(problem, token, [&](std::int64_t k, float code, float scale) {
      params.inputs.codes.store(token, k, grouped ? code * scale : code);
      if (k == 0) params.inputs.scales[token] = grouped ? 1.0F : scale;
    });
  });
}

__global__ void scale_products_kernel(const __grid_constant__ InputParams params) {
  const Rows& products = params.products;
  for_each_element(
      params.problem.tokens, params.problem.n, [&](std::int64_t token, std::int64_t row) {
        products.store(token, row, products.load(token, row) * params.inputs.scales[token]);
      });
}

}  // namespace

void quantize_inputs(const Problem& problem, const QuantizedInputs& inputs, Stream stream) {
  launch(quantize_inputs_kernel, plain_shape(problem.tokens * 32), InputParams{problem, inputs},
         stream);
}

void scale_products(const Problem& problem, const QuantizedInputs& inputs, const Rows& products,
                    Stream stream) {
  launch(scale_products_kernel, plain_shape(problem.tokens * problem.n),
         InputParams{problem, inputs, products}, stream);
}

void run(const Dequantization& job, Stream stream) {
  const DeviceScope scope(job.device.index);
  launch(dequantize_kernel, plain_shape(job.n * ceil_div(job.k, kRun)), job, stream);
}

}  // namespace linfuse::cuda
