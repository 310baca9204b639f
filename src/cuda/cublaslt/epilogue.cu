// A thread takes four columns of a few tokens, which share its scales and biases.
#include "cuda/common/grid.cuh"
#include "cuda/cublaslt/epilogue.h"
#include "cuda/sm80/output.cuh"

namespace linfuse::cuda {
namespace {

constexpr int kThreadTokens = 4;

struct Params {
  Problem problem;
  Rows products;
};

__global__ void epilogue_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const auto visit = [&](std::int64_t group, std::int64_t quad) {
    const int last_column = static_cast<int>(problem.columns()) - 1;
    const auto first = static_cast<int>(4 * quad);
    const auto first_token = static_cast<int>(group * kThreadTokens);
    const int count = min(static_cast<int>(problem.tokens) - first_token, kThreadTokens);
    Float4 sums[kThreadTokens][2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= 4 && !problem.gated()) break;
      const std::int64_t row = problem.row_of(min(first + i % 4, last_column), i / 4);
      const Rows& scales = problem.weight.scales;
      const float scale = scales.data != nullptr ? scales.load(0, row) : 1.0F;
#pragma unroll
      for (int token = 0; token < kThreadTokens; ++token) {
        const std::byte* products = params.products.row(first_token + min(token, count - 1));
        sums[token][i / 4][i % 4] = reinterpret_cast<const float*>(products)[row] * scale;
      }
    }
    const sm80::OutputColumns output(problem, 0, first);
#pragma unroll
    for (int token = 0; token < kThreadTokens; ++token) {
      if (token < count) output.write(first_token + token, {}, sums[token]);
    }
  };
  for_each_element(ceil_div(problem.tokens, kThreadTokens), ceil_div(problem.columns(), 4), visit);
}

}  // namespace

void launch_epilogue(const Problem& problem, const Rows& products, Stream stream) {
  const std::int64_t threads =
      ceil_div(problem.tokens, kThreadTokens) * ceil_div(problem.columns(), 4);
  launch(epilogue_kernel, plain_shape(threads), Params{problem, products}, stream);
}

}  // namespace linfuse::cuda
