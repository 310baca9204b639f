#include "cuda/sm80/layer.h"

#include <ranges>
#include <tuple>

#include "adapters/pool_table.h"
#include "cuda/lora/sizes.h"

namespace linfuse::cuda::sm80 {
namespace {

/// Byte offsets within a row, row numbers and tile numbers are 32-bit.
constexpr std::int64_t kMaxExtent = 1 << 29;
constexpr std::int64_t kMaxOutputs = std::int64_t{1} << 35;
constexpr int kBandTiles = 8;
/// A block goes on to more tiles of rows until it has read up to this much, to spread its start-up.
constexpr int kBlockRunBytes = 96 << 10;
constexpr int kShrinkBlocksPerSm = 4;
constexpr int kMaxShrinkChunks = 8;

Partials carve_partials(const Problem& problem, int splits, ScratchCarver& carver) {
  if (splits == 1) return {};
  const auto half = static_cast<int>(round_up(problem.columns(), 4));
  const std::int64_t pair = problem.gated() ? 2 * half : half;
  return {carver.take<float>(splits * problem.tokens * pair), splits, half, pair,
          problem.tokens * pair};
}

int units_of(const AdapterData& adapters) {
  return adapters.slices * ceil_div(adapters.max_rank, lora::kUnitRanks);
}

/// K is cut into chunks where `linear` has too few segments to fill the card.
Shrunk carve_shrunk(const Problem& problem, const Pairs& pairs, const DeviceInfo& device,
                    ScratchCarver& carver) {
  const AdapterData& adapters = problem.adapters;
  const auto least_items =
      std::max<std::int64_t>(std::int64_t{ceil_div(pairs.count, 8)} * units_of(adapters), 1);
  const bool cuts = pairs.expert_ids.data == nullptr && !problem.batch_invariant;
  const std::int64_t wanted = std::clamp<std::int64_t>(
      kShrinkBlocksPerSm * device.processors / least_items, 1, cuts ? kMaxShrinkChunks : 1);
  Shrunk shrunk{
      .slices = adapters.slices,
      .chunk_inputs = static_cast<int>(round_up(ceil_div(problem.k, wanted), kShrinkInputs)),
      .ranks = round_up(adapters.max_rank, kFactorPadding)};
  shrunk.chunks = static_cast<int>(ceil_div(problem.k, shrunk.chunk_inputs));
  shrunk.data =
      carver.take<float>(std::int64_t{pairs.count} * shrunk.slices * shrunk.chunks * shrunk.ranks);
  return shrunk;
}

dim3 shrink_grid(const Params& params, const DeviceInfo& device) {
  const Pairs& pairs = params.pairs;
  const int rows = params.shrinks_by_pair ? pairs.count : pairs.tile_count;
  const int most_segments = params.shrinks_by_pair ? 1 : std::min(pairs.tile_tokens, pairs.count);
  const int most_items = most_segments * params.shrunk.chunks * units_of(params.problem.adapters);
  const int columns = std::min(ceil_div(kShrinkBlocksPerSm * device.processors, rows), most_items);
  return {static_cast<unsigned>(rows), static_cast<unsigned>(columns)};
}

/// Elsewhere a fourth stage would cost an SM a block that it has more use for.
int stages_of(const Geometry& geometry, const GroupTables& tables) {
  const bool gains = geometry.shape.tokens == kMaxTileTokens ||
                     (geometry.shape.row_tiles == 1 && geometry.steps == 1);
  const bool fits = geometry.shared_bytes(kMaxStages, tables.row_bytes()) <= kMaxSharedBytes;
  return gains && fits ? kMaxStages : kMinStages;
}

/// The run whose waves of blocks end soonest. A block's start-up takes about half a tile's time.
int run_tiles_of(const Params& params, const Geometry& geometry, std::int64_t token_tiles,
                 const DeviceInfo& device) {
  const int shared_bytes = geometry.shared_bytes(params.stages, params.tables.row_bytes());
  const int fitting =
      (device.max_shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
  const int wave = std::min(geometry.blocks(), fitting) * device.processors;
  const auto cost = [&](int tiles) {
    return ceil_div(token_tiles * ceil_div(params.row_tiles, tiles), wave) * (2 * tiles + 1);
  };
  const int longest = std::max(kBlockRunBytes / geometry.rows() / params.weight_row_bytes, 1);
  return std::ranges::min(std::views::iota(1, longest + 1), {}, cost);
}

void launch_product(const Params& params, const LaunchShape& shape, Stream stream) {
  switch (variant_of(params.problem).value()) {
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  case Variant::k##Name:                \
    return launch_variant<Variant::k##Name>(params, shape, stream);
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

int shape_for(std::int64_t tokens, bool fp8_inputs) {
  const std::int64_t held = std::min<std::int64_t>(tokens, most_tile_tokens(fp8_inputs));
  return static_cast<int>(std::ranges::lower_bound(kShapes, held, {}, &Shape::tokens) -
                          kShapes.begin());
}

Geometry geometry_of(const Problem& problem, int shape) {
  return {kShapes[shape], steps_of(problem.weight), problem.weight.grouped(),
          has_input_groups(problem.weight)};
}

Layer::Layer(const Problem& problem, const Pairs& pairs, Role role, const DeviceInfo& device,
             ScratchCarver& carver)
    : reorders_pairs_(pairs.experts > 1 && problem.weight.places != nullptr),
      given_(problem),
      prologue_(problem, {.copy = needs_aligning(problem), .base = !reorders_pairs_}, carver) {
  const WeightData& weight = problem.weight;
  const Geometry geometry = geometry_of(problem, role.shape);
  const GroupTables tables(weight, geometry.inputs(), 16);
  const int window_inputs =
      std::max(tables.scales.bytes << tables.scales.place_shift, geometry.inputs());
  params_ = {
      .problem = prologue_.rest_of(problem),
      .pairs = pairs,
      .pairs_per_input = role.pairs_per_input,
      .pairs_per_base_input = reorders_pairs_ ? 1 : role.pairs_per_input,
      .partials = carve_partials(problem, role.k_splits, carver),
      .tables = tables,
      .weight_row_bytes = weight_row_bytes(problem),
      .input_row_bytes = round_up(input_row_bytes(problem), 16),
      .shape = role.shape,
      .stages = stages_of(geometry, tables),
      .window_bytes = geometry.rows() * tables.row_bytes(),
      .window_mask = window_inputs / geometry.inputs() - 1,
      .row_tiles = static_cast<int>(ceil_div(problem.n, geometry.rows())),
      .settled = role.settled,
      .shrinks_by_pair = pairs.expert_ids.data != nullptr && pairs.count <= 4 * pairs.experts};
  params_.stages_bytes = params_.stages * geometry.stage_bytes();
  params_.windows_bytes = params_.stages * params_.window_bytes;
  for (int i = 0; i < GroupOffsets::kCount; ++i) {
    params_.group_offsets.scales[i] = offset_in(tables.scales, geometry.rows(), i * kBlockInputs);
    params_.group_offsets.zeros[i] = offset_in(tables.zeros, geometry.rows(), i * kBlockInputs);
  }
  if (geometry.takes_runs() && role.k_splits == 1) {
    params_.run_tiles = run_tiles_of(params_, geometry, role.usual_tiles, device);
  }
  if (reorders_pairs_) {
    params_.problem.base.values = {carver.take<std::uint16_t>(pairs.count * weight.place_count),
                                   weight.place_count, problem.x.dtype};
  }
  // Experts' tiles are already in the order of their weights.
  if (pairs.experts == 1) {
    params_.band = ceil_div(pairs.tile_count, ceil_div(pairs.tile_count, kBandTiles));
  }
  if (problem.has_adapters()) params_.shrunk = carve_shrunk(problem, pairs, device, carver);
}

LaunchShape Layer::launch_shape() const {
  return {
      dim3(round_up(params_.pairs.tile_count, params_.band) * params_.runs(),
           params_.partials.splits),
      kThreads,
      geometry_of(given_, params_.shape).shared_bytes(params_.stages, params_.tables.row_bytes()),
      true};
}

Tiling Layer::tiling() const {
  const Geometry geometry = geometry_of(given_, params_.shape);
  const dim3 grid = launch_shape().grid;
  return {geometry.shape.tokens, geometry.rows(), params_.partials.splits,
          static_cast<int>(grid.x * grid.y), params_.stages};
}

void Layer::run(const DeviceInfo& device, Stream stream) const {
  std::ignore = prologue_.run(given_, stream);
  Params params = params_;
  if (reorders_pairs_) launch_reorder(params, stream);
  if (given_.has_adapters()) {
    params.go = GoSignal::make();
    launch_shrink(params, shrink_grid(params, device), stream);
  }
  launch_product(params, launch_shape(), stream);
  if (params.partials.splits > 1) launch_finish(params, stream);
}

}  // namespace linfuse::cuda::sm80
