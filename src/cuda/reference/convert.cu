#include "cuda/common/grid.cuh"
#include "cuda/reference/convert.h"
#include "cuda/reference/input_scale.cuh"

namespace linfuse::cuda {
namespace {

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

}  // namespace linfuse::cuda
