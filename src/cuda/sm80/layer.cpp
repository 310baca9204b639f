#include "cuda/sm80/layer.h"

#include <tuple>

#include "adapters/pool_table.h"
#include "cuda/sm80/route.h"

namespace linfuse::cuda::sm80 {
namespace {

/// Byte offsets within a row, row numbers and tile numbers are 32-bit.
constexpr std::int64_t kMaxExtent = 1 << 29;
constexpr std::int64_t kMaxOutputs = std::int64_t{1} << 35;
constexpr int kBandTiles = 8;

bool needs_aligning(const Problem& problem) {
  return problem.k % 8 != 0 || !problem.x.aligned_to(16);
}

Partials carve_partials(const Problem& problem, int splits, ScratchCarver& carver) {
  if (splits == 1) return {};
  const auto half = static_cast<int>(round_up(problem.columns(), 4));
  const std::int64_t pair = problem.gated() ? 2 * half : half;
  return {carver.take<float>(splits * problem.tokens * pair), splits, half, pair,
          problem.tokens * pair};
}

void launch_product(const Params& params, Stream stream) {
  const dim3 grid(round_up(params.routing.tile_count, params.band) * params.row_tiles,
                  params.partials.splits);
  switch (variant_of(params.problem).value()) {
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  case Variant::k##Name:                \
    return launch_variant<Variant::k##Name>(params, grid, stream);
#include "formats/formats.def"
  }
}

}  // namespace

const char* unsupported(const Problem& problem, std::int64_t pairs, const DeviceInfo& device) {
  if (!problem.has_base()) return "needs a base weight";
  if (problem.x.dtype == DType::kFloat32) return "needs float16 or bfloat16";
  if (problem.k == 0 || problem.n == 0) return "needs at least one input and output";
  if (problem.weight.borrowed) return "reads only packed codes";
  if (const char* reason = untuned_format(problem)) return reason;
  if (device.max_shared_bytes < kMaxSharedBytes) return "needs 99 KB of shared memory";
  if (std::max({pairs, problem.k, problem.n}) > kMaxExtent ||
      pairs * round_up(problem.n, kThreads) > kMaxOutputs) {
    return "needs at most 2^29 tokens, inputs or rows, and 2^35 outputs";
  }
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (weight_row_bytes(problem) % 16 != 0 || !rows_of_part(problem, part).aligned_to(16)) {
      return "needs the weight's rows in aligned pieces of 16 bytes";
    }
  }
  return nullptr;
}

Geometry geometry_of(const Problem& problem, int tile_tokens) {
  const WeightData& weight = problem.weight;
  return {tile_tokens, steps_of(weight), weight.grouped(), has_input_groups(weight)};
}

int row_tiles_of(const Problem& problem, int tile_tokens) {
  return static_cast<int>(ceil_div(problem.n, geometry_of(problem, tile_tokens).rows()));
}

Layer::Layer(const Problem& problem, const Routing& routing, int pairs_per_input, int k_splits,
             ScratchCarver& carver)
    : reorders_pairs_(routing.experts > 1 && problem.weight.places != nullptr),
      given_(problem),
      prologue_(problem, {.copy = needs_aligning(problem), .base = !reorders_pairs_}, carver),
      params_{.problem = prologue_.rest_of(problem),
              .routing = routing,
              .pairs_per_input = pairs_per_input,
              .pairs_per_base_input = reorders_pairs_ ? 1 : pairs_per_input,
              .partials = carve_partials(problem, k_splits, carver),
              .tables = {problem.weight, geometry_of(problem, routing.tile_tokens).inputs(), 16},
              .weight_row_bytes = weight_row_bytes(problem),
              .input_row_bytes = round_up(input_row_bytes(problem), 16),
              .row_tiles = row_tiles_of(problem, routing.tile_tokens)} {
  const WeightData& weight = problem.weight;
  if (reorders_pairs_) {
    params_.problem.base.values = {carver.take<std::uint16_t>(routing.pairs * weight.place_count),
                                   weight.place_count, problem.x.dtype};
  }
  // Experts' tiles are already in the order of their weights.
  if (routing.experts == 1) {
    params_.band = ceil_div(routing.tile_count, ceil_div(routing.tile_count, kBandTiles));
  }
  if (!problem.has_adapters()) return;
  Shrunk& shrunk = params_.shrunk;
  shrunk.slices = problem.adapters.slices;
  shrunk.ranks = round_up(problem.adapters.max_rank, kFactorPadding);
  shrunk.data = carver.take<float>(std::int64_t{routing.pairs} * shrunk.slices * shrunk.ranks);
  // These would be read through L1, where a block that has not waited may find old lines.
  params_.follows_shrink = !weight.unsettled && !has_input_groups(weight);
}

void Layer::run(const DeviceInfo& device, Stream stream) const {
  std::ignore = prologue_.run(given_, stream);
  if (reorders_pairs_) launch_reorder(params_, stream);
  if (given_.has_adapters()) launch_shrink(params_, device, stream);
  launch_product(params_, stream);
  if (params_.partials.splits > 1) launch_finish(params_, stream);
}

}  // namespace linfuse::cuda::sm80
