#include "adapters/lora_element.h"
#include "core/epilogue.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/reference/input_scale.cuh"
#include "cuda/reference/layer.h"
#include "formats/weight_element.h"

namespace linfuse::cuda {
namespace {

struct Params {
  Problem problem;
  Rows products;
  float* shrunk;
};

/// A warp's dot product of a token with `other(k)`.
template <class Other>
__device__ float dot(const Problem& problem, std::int64_t token, const Other& other) {
  float sum = 0.0F;
  for (std::int64_t k = lane_index(); k < problem.k; k += 32)
    sum += problem.x.load(token, k) * other(k);
  return warp_sum(sum);
}

/// The same with a row of W, less the row's own scale.
__device__ float base_product(const Problem& problem, std::int64_t token,
                              const WeightRow& weights) {
  if (!problem.weight.quantizes_inputs) {
    return dot(problem, token, [&](std::int64_t k) { return weights.unscaled(k); });
  }
  const bool grouped = problem.weight.grouped();
  float sum = 0.0F;
  float of_token = 1.0F;
  for_each_code(problem, token, [&](std::int64_t k, float code, float scale) {
    sum += (grouped ? code * scale : code) * weights.unscaled(k);
    if (!grouped) of_token = scale;
  });
  return warp_sum(sum) * __shfl_sync(kAllLanes, of_token, 0);
}

/// Warps that share the ranks of one token and slice.
constexpr int kRankWarps = 16;

__global__ void shrink_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const AdapterData& adapters = problem.adapters;
  for_each_element<32>(
      problem.tokens, adapters.slices * kRankWarps, [&](std::int64_t token, int index) {
        const std::int64_t id = adapters.id(token);
        if (id < 0 || !is_loaded(adapters, id)) return;
        const int slice = index / kRankWarps;
        const SliceEntry entry = slot_entries(adapters, id)[slice];
        for (int r = index % kRankWarps; r < entry.rank; r += kRankWarps) {
          const float sum = dot(problem, token, [&](std::int64_t k) {
            return load_float(entry.a, problem.x.dtype, r * a_stride(problem.k) + k);
          });
          if (lane_index() == 0) params.shrunk[shrunk_index(adapters, token, slice) + r] = sum;
        }
      });
}

/// A team of 32 computes the base product itself; a team of 1 has none to compute.
template <int kTeam>
__global__ void output_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  for_each_element<kTeam>(
      problem.tokens, problem.columns(), [&](std::int64_t token, std::int64_t column) {
        const std::int64_t id = problem.has_adapters() ? problem.adapters.id(token) : -1;
        if (id < 0 && !problem.has_base()) return;
        const auto sum_of = [&](std::int64_t row) {
          float sum = 0.0F;
          if (problem.has_base()) {
            const WeightRow weights(problem.weight, problem.x.dtype, row);
            sum = weights.scale() * (kTeam == 1 ? params.products.load(token, row)
                                                : base_product(problem, token, weights));
          }
          return id < 0 ? sum : adapted_element(problem, params.shrunk, id, token, row, sum);
        };
        const bool bad_id = id >= 0 && !is_loaded(problem.adapters, id);
        const float value = bad_id ? NAN : output_element(problem, token, column, sum_of);
        if (threadIdx.x % kTeam == 0) problem.out.store(token, column, value);
      });
}

}  // namespace

float* carve_plain_shrunk(const Problem& problem, ScratchCarver& carver) {
  return carver.take<float>(shrunk_index(problem.adapters, problem.tokens, 0));
}

void launch_plain_layer(const Problem& problem, const Rows& products, float* shrunk,
                        Stream stream) {
  const Params params{problem, products, shrunk};
  if (problem.has_adapters()) {
    launch(shrink_kernel, plain_shape(problem.tokens * problem.adapters.slices * kRankWarps * 32),
           params, stream);
  }
  const std::int64_t outputs = problem.tokens * problem.columns();
  if (problem.has_base() && products.data == nullptr) {
    launch(output_kernel<32>, plain_shape(outputs * 32), params, stream);
  } else {
    launch(output_kernel<1>, plain_shape(outputs), params, stream);
  }
}

}  // namespace linfuse::cuda
