#include "adapters/lora_element.h"
#include "core/epilogue.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/reference/input_scale.cuh"
#include "cuda/reference/layer.h"
#include "formats/weight_element.h"

namespace linfuse::cuda {
namespace {

/// What one row of the output is made from.
struct Source {
  std::int64_t input;  ///< a row of x
  int expert;          ///< negative to leave the row out
  int slot;            ///< of the table
};

struct Params {
  Problem problem;
  Rows products;
  float* shrunk;
  /// In `moe`, where the problem's tokens are pairs.
  Rows expert_ids;
  int experts = 1;
  int choices = 1;
  int pairs_per_input = 1;

  [[nodiscard]] __device__ Source source_of(std::int64_t row) const {
    const std::int64_t token = row / choices;
    const std::int64_t index = token * expert_ids.stride + row % choices;
    const std::int64_t id =
        expert_ids.data != nullptr ? load_index(expert_ids.data, expert_ids.dtype, index) : 0;
    if (id < 0 || id >= experts) return {0, -1, -1};
    const auto expert = static_cast<int>(id);
    const AdapterData& adapters = problem.adapters;
    return {row / pairs_per_input, expert,
            problem.has_adapters() ? adapters.slot(adapters.id(token), expert, experts) : -1};
  }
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
        const Source source = params.source_of(token);
        const int id = source.slot;
        if (id < 0 || !is_loaded(adapters, id)) return;
        const int slice = index / kRankWarps;
        const SliceEntry entry = slot_entries(adapters, id)[slice];
        for (int r = index % kRankWarps; r < entry.rank; r += kRankWarps) {
          const float sum = dot(problem, source.input, [&](std::int64_t k) {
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
        const Source source = params.source_of(token);
        const int id = source.slot;
        if (source.expert < 0 || (id < 0 && !problem.has_base())) return;
        const auto sum_of = [&](std::int64_t row) {
          float sum = 0.0F;
          if (problem.has_base()) {
            const WeightRow weights(problem.weight, problem.x.dtype,
                                    source.expert * problem.n + row, source.expert * problem.k);
            sum = weights.scale() * (kTeam == 1 ? params.products.load(token, row)
                                                : base_product(problem, source.input, weights));
          }
          return id < 0 ? sum : adapted_element(problem, params.shrunk, id, token, row, sum);
        };
        const bool bad_id = id >= 0 && !is_loaded(problem.adapters, id);
        const float value =
            bad_id ? NAN : output_element(problem, token, column, sum_of, source.expert);
        if (threadIdx.x % kTeam == 0) problem.out.store(token, column, value);
      });
}

void launch_steps(const Params& params, Stream stream) {
  const Problem& problem = params.problem;
  if (problem.has_adapters()) {
    launch(shrink_kernel, plain_shape(problem.tokens * problem.adapters.slices * kRankWarps * 32),
           params, stream);
  }
  const std::int64_t outputs = problem.tokens * problem.columns();
  if (problem.has_base() && params.products.data == nullptr) {
    launch(output_kernel<32>, plain_shape(outputs * 32), params, stream);
  } else {
    launch(output_kernel<1>, plain_shape(outputs), params, stream);
  }
}

}  // namespace

float* carve_plain_shrunk(const Problem& problem, ScratchCarver& carver) {
  return carver.take<float>(shrunk_index(problem.adapters, problem.tokens, 0));
}

void launch_plain_layer(const Problem& problem, const Rows& products, float* shrunk,
                        Stream stream) {
  launch_steps({problem, products, shrunk}, stream);
}

void launch_plain_experts(const MoeProblem& moe, const Problem& layer, int pairs_per_input,
                          float* shrunk, Stream stream) {
  launch_steps({layer, {}, shrunk, moe.expert_ids, moe.experts, moe.choices, pairs_per_input},
               stream);
}

}  // namespace linfuse::cuda
