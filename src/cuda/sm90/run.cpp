#include "cuda/sm90/run.h"

#include <tuple>
#include <utility>

#include "cuda/common/tensor_map.h"
#include "cuda/formats/tuned.h"
#include "cuda/lora/segmented/inputs.h"

namespace linfuse::cuda::sm90 {
namespace {

/// The tokens whose x stays in L2 while W goes by.
constexpr int kBandTokens = 2048;

int band_tiles_of(const Schedule& schedule) {
  const int bands = ceil_div(schedule.token_tiles, kBandTokens / schedule.geometry.tokens);
  return ceil_div(schedule.token_tiles, bands);
}

int least_tokens(const Problem& problem, const Geometry& geometry) {
  int tokens = kMinTokens;
  while (panels_for(steps_of(problem.weight), tokens) != geometry.panels) tokens += kTokenStep;
  return tokens;
}

bool can_box(const Problem& problem, const Rows& rows) {
  return rows.dtype == problem.x.dtype && problem.columns() % 8 == 0 &&
         can_map(rows, problem.columns());
}

void map_operands(GemmParams& params) {
  const Problem& problem = params.problem;
  const Geometry& geometry = params.geometry;
  const auto last_tokens = params.expert_tiles != nullptr
                               ? geometry.tokens
                               : static_cast<int>((problem.tokens - 1) % geometry.tokens + 1);
  // The second half of a shared box starts where the swizzle does, at a multiple of 8 rows.
  params.last_box_tokens = geometry.multicast ? round_up(last_tokens, 16) / 2 : last_tokens;
  const Rows x{problem.base.values.data, problem.base.values.stride_bytes(), DType::kInt8};
  const Extent inputs{problem.tokens, input_row_bytes(problem)};
  params.x = map_of(x, inputs, {geometry.box_tokens(), kPanelBytes});
  params.last_x = map_of(x, inputs, {params.last_box_tokens, kPanelBytes});
  std::int64_t first_row = 0;
  for (int part = 0; part < problem.weight.part_count; ++part) {
    const std::int64_t end_row = problem.weight.parts[part].end_row;
    params.weights[part] =
        map_of(rows_of_part(problem, part), {end_row - first_row, weight_row_bytes(problem)},
               {geometry.rows() / 2, geometry.weight_row_bytes});
    first_row = end_row;
  }

  const bool has_residual = problem.residual.data != nullptr;
  params.plain_output = problem.out.dtype == DType::kFloat32 && !has_residual && !problem.gated() &&
                        std::in_range<int>(problem.out.stride);
  params.boxed_output =
      can_box(problem, problem.out) && (!has_residual || can_box(problem, problem.residual));
  if (!params.boxed_output) return;
  const Extent matrix{problem.tokens, problem.columns()};
  const Extent box{kTokenStep, problem.gated() ? kWarpgroupRows / 2 : kWarpgroupRows};
  params.out = map_of(problem.out, matrix, box);
  if (has_residual) params.residual = map_of(problem.residual, matrix, box);
}

GemmParams params_of(const Problem& problem, const Schedule& schedule,
                     const segmented::Shrunk& shrunk, const experts::TokenTile* expert_tiles) {
  const Geometry& geometry = schedule.geometry;
  const int band_tiles = expert_tiles != nullptr ? 1 : band_tiles_of(schedule);
  // Scales of groups take no such hint, and would fill L2 in the weights' place.
  const bool streams_weights = band_tiles == schedule.token_tiles && !geometry.has_tables;
  GemmParams params{.problem = problem,
                    .shrunk = shrunk,
                    .go = problem.has_adapters() ? GoSignal::make() : GoSignal{},
                    .expert_tiles = expert_tiles,
                    .geometry = geometry,
                    .least_tokens = least_tokens(problem, geometry),
                    .stage_bytes = geometry.stage_bytes(),
                    .weight_bytes = geometry.weight_bytes(),
                    .stage_planes = geometry.weight_row_bytes / 16,
                    .finished_steps = geometry.finished_steps(),
                    .staging_offset = geometry.staging_offset(schedule.stages),
                    .staging_bytes = geometry.staging_bytes(),
                    .tables = {problem.weight, 0, kWindowBytes},
                    .tables_offset = geometry.tables_offset(schedule.stages),
                    .input_scales_offset = geometry.input_scales_offset(schedule.stages),
                    .stages = schedule.stages,
                    .k_stages = schedule.k_stages,
                    .split_stages = schedule.split_stages,
                    .token_tiles = schedule.token_tiles,
                    .strips = schedule.strips,
                    .band_tiles = Divisor(band_tiles),
                    .last_band_tiles = Divisor((schedule.token_tiles - 1) % band_tiles + 1),
                    .band_size = Divisor(band_tiles * schedule.strips),
                    .window_tokens = Divisor(segmented::Windows(problem).tokens),
                    .streams_weights = streams_weights,
                    .clamps = problem.swiglu != Swiglu{}};
  map_operands(params);
  return params;
}

LaunchShape shape_of(const Schedule& schedule) {
  const Geometry& geometry = schedule.geometry;
  return {dim3(schedule.workers), (geometry.warpgroups + 1) * kWarpgroupThreads,
          geometry.shared_bytes(schedule.stages), true, geometry.blocks()};
}

}  // namespace

bool fits_parts(const Problem& problem, int tile_rows) {
  const std::int64_t up_rows = problem.gate == Gate::kStacked ? problem.n / 2 : problem.n;
  std::int64_t first_row = 0;
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (problem.weight.parts[part].end_row == first_row) return false;
    if (first_row % up_rows % (tile_rows / 2) != 0) return false;
    first_row = problem.weight.parts[part].end_row;
  }
  return true;
}

const char* unsupported(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return "needs a base weight";
  if (const char* reason = untuned_format(problem)) return reason;
  // The scales of groups are read before the wait for the preceding launch.
  if (problem.weight.grouped() && problem.weight.unsettled) return "needs a packed weight's groups";
  if (const char* reason = segmented::unsupported(problem, device)) return reason;
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (!can_map(rows_of_part(problem, part), weight_row_bytes(problem))) {
      return "needs the weight's rows aligned to 16 bytes";
    }
  }
  return fits_parts(problem, kWarpgroupRows) ? nullptr : "needs parts in multiples of 32 rows";
}

void launch_experts(const Problem& problem, const Schedule& schedule,
                    const segmented::Shrunk& shrunk, const experts::TokenTile* expert_tiles,
                    Stream stream) {
  const GemmParams params = params_of(problem, schedule, shrunk, expert_tiles);
  if (problem.has_adapters()) {
    segmented::launch_shrink(problem, shrunk, schedule.shrink, params.go, stream);
  }
  launch_gemm(params, shape_of(schedule), stream);
}

void run(const Problem& problem, const Schedule& schedule, void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  const segmented::Inputs inputs(problem, carver);
  const Prologue& prologue = inputs.prologue();
  const GemmParams params =
      params_of(prologue.rest_of(problem), schedule, inputs.shrunk(), nullptr);
  if (!problem.has_adapters()) {
    std::ignore = prologue.run(problem, stream);
  } else if (schedule.shrink.place == ShrinkPlace::kBefore && prologue.only_quantizes()) {
    // Neither fills the card's memory pipes alone. No signal comes, so the GEMM waits for both.
    segmented::launch_shrink(params.problem, params.shrunk, schedule.shrink, {}, stream);
    prologue.run_beside(problem, stream);
  } else {
    segmented::launch_shrink(prologue.run(problem, stream), params.shrunk, schedule.shrink,
                             params.go, stream);
  }
  launch_gemm(params, shape_of(schedule), stream);
}

}  // namespace linfuse::cuda::sm90
