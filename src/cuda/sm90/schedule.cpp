#include "cuda/sm90/schedule.h"

#include "cuda/formats/tuned.h"

namespace linfuse::cuda::sm90 {
namespace {

Geometry geometry_of(const Problem& problem, const Tiling& tiling) {
  const WeightData& weight = problem.weight;
  const int panels = panels_for(steps_of(weight), tiling.tile_tokens);
  const bool in_blocks = has_block_scales(problem);
  return {.tokens = tiling.tile_tokens,
          .warpgroups = tiling.tile_rows / kWarpgroupRows,
          .panels = panels,
          .weight_row_bytes = panels * kPanelBytes / steps_of(weight),
          .wide = needs_wide_kernel(problem, tiling.tile_tokens) ||
                  transposes(in_blocks, tiling.tile_tokens, tiling.tile_rows),
          .has_tables = weight.grouped() && !in_blocks,
          .has_input_groups = has_input_groups(weight),
          .has_block_scales = in_blocks,
          .k_splits = tiling.k_splits};
}

/// The SMs that the shrink has in `place`, or 0. It needs a cluster for each window.
int shrink_processors(const Problem& problem, const DeviceInfo& device, const Schedule& schedule,
                      ShrinkPlace place) {
  if (place == ShrinkPlace::kBefore) return device.processors;
  const int windows = segmented::Windows(problem).count;
  if (place == ShrinkPlace::kApart) {
    // Larger clusters than the shrink's pairs leave gaps, and one that finds no place runs last.
    const int gaps = schedule.geometry.k_splits > 2 ? device.processors / 16 : 0;
    const int spare = (device.processors - schedule.workers - gaps) / 2 * 2;
    return spare >= std::max(2 * windows, device.processors / 8) ? spare : 0;
  }
  const Geometry& geometry = schedule.geometry;
  // The shrink has the registers of two warpgroups, and an SM those of five.
  const bool leaves_registers = !geometry.wide && geometry.warpgroups <= 2;
  // More blocks would double up on some SMs, where the GEMM would have to wait.
  const int reached = segmented::processors_for_large_clusters(device);
  return leaves_registers && schedule.block_tiles() <= device.processors && 4 * windows <= reached
             ? reached
             : 0;
}

}  // namespace

Schedule::Schedule(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
                   ShrinkPlace place)
    : geometry(geometry_of(problem, tiling)),
      k_stages(ceil_div(input_row_bytes(problem), geometry.panels * kPanelBytes)),
      split_stages(ceil_div(k_stages, tiling.k_splits)),
      token_tiles(static_cast<int>(ceil_div(problem.tokens, tiling.tile_tokens))) {
  const auto row_tiles = static_cast<int>(ceil_div(problem.n, tiling.tile_rows));
  // Sharing x saves L2 bandwidth, which only wide tiles lack, and makes a block slower to start.
  geometry.multicast = row_tiles > 1 && geometry.tokens > kNarrowTokens && !geometry.splits_k();
  strips = ceil_div(row_tiles, geometry.sharers());

  const int clusters = token_tiles * strips;
  const int rounds = ceil_div(clusters, std::max(device.processors / geometry.blocks(), 1));
  workers = geometry.splits_k() ? block_tiles() : geometry.blocks() * ceil_div(clusters, rounds);

  shrink = segmented::plan_shrink(problem, device, place,
                                  shrink_processors(problem, device, *this, place));
  const bool fp8_inputs = has_fp8_inputs(problem.weight);
  if (shrink.processors == 0 || geometry.warpgroups > most_warpgroups(geometry.wide, fp8_inputs))
    return;
  // Its transposed mainloop would wait for the other warpgroup.
  if (geometry.wide && geometry.warpgroups == 1) return;
  int room = device.max_shared_bytes - geometry.shared_bytes(0);
  if (place == ShrinkPlace::kBeside) room -= shrink.shared_bytes + kReservedSharedBytes;
  stages = std::min(room / (geometry.shared_bytes(1) - geometry.shared_bytes(0)), kMaxStages);
}

}  // namespace linfuse::cuda::sm90
