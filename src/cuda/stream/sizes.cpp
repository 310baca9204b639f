#include "cuda/stream/sizes.h"

#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/common/tensor_map.h"
#include "cuda/formats/tuned.h"

namespace linfuse::cuda::stream {
namespace {

int ring_stages(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                const Tiling& tiling, int stage_bytes) {
  const auto stages_in = [&](int bytes) {
    return std::min((bytes - static_cast<int>(sizeof(Header))) / stage_bytes, kMaxStages);
  };
  if (!shares_sm(device)) return stages_in(device.max_shared_bytes);
  const int both = device.max_shared_bytes - kReservedSharedBytes;
  const int half = stages_in(both / 2);
  if (!problem.has_base() || tiling.workers > device.processors) return half;
  if (needs_finish(problem, tiling.k_splits)) {
    // The next call's first weights would hold up the finish kernel, if there were more.
    constexpr int kMostEarlyBytes = 96 << 10;
    return std::min(stages_in(both - finish_shared_bytes(device, geometry)),
                    kMostEarlyBytes / (tiling.tile_rows * geometry.row_bytes()));
  }
  // Our own weights fill a whole ring while the previous launch drains. The caller's cannot be read
  // that early, and gain more from a block that is already in place. So does a short call.
  const bool is_short =
      half > 1 && rounds_of(problem, tiling) * k_stages(problem, geometry) <= 2 * half;
  return problem.weight.owned() && !is_short ? stages_in(device.max_shared_bytes) : half;
}

StageLayout lay_out_stage(const Problem& problem, Geometry geometry, int weight_rows, int steps,
                          const GroupTables& tables) {
  // `wgmma` reads whole tiles of tokens.
  const auto input_rows = geometry == kWide
                              ? geometry.tokens()
                              : std::min<std::int64_t>(geometry.tokens(), problem.tokens);
  const int input_offset = weight_rows * geometry.row_bytes();
  const int table_offset =
      input_offset + static_cast<int>(input_rows) * geometry.input_bytes(steps);
  return {weight_rows, static_cast<int>(input_rows), input_offset, table_offset,
          table_offset + geometry.rows() * tables.row_bytes()};
}

int stage_bytes(const StageLayout& layout, Geometry geometry, bool input_groups) {
  const int boxes =
      layout.input_scale_offset + (input_groups ? geometry.k_warps * kGroupScaleBytes : 0);
  return round_up(std::max(boxes, geometry.sums_bytes()), alignof(Header));
}

}  // namespace

bool shares_sm(const DeviceInfo& device) {
  return device.capability >= 90 && device.max_shared_bytes > 200 * 1024;
}

GroupTables tables_of(const Problem& problem, Geometry geometry) {
  return {problem.weight, geometry.row_bytes() * 8 / info_of(problem.weight.format).bits, 16};
}

int k_stages(const Problem& problem, Geometry geometry) {
  return ceil_div(weight_row_bytes(problem), geometry.row_bytes());
}

std::int64_t rounds_of(const Problem& problem, const Tiling& tiling) {
  return ceil_div(ceil_div(problem.n, tiling.tile_rows) * tiling.k_splits, tiling.workers);
}

bool needs_finish(const Problem& problem, int k_splits) {
  return problem.has_adapters() || k_splits > 1;
}

bool pairs_rows(const Problem& problem, int k_splits) { return problem.gated() && k_splits == 1; }

bool loads_by_tma(const Problem& problem, const DeviceInfo& device, int k_splits) {
  const bool skips_rows = pairs_rows(problem, k_splits) && problem.gate == Gate::kInterleaved;
  return device.capability >= 90 && problem.weight.part_count == 1 && !skips_rows &&
         can_map(rows_of_part(problem, 0), weight_row_bytes(problem));
}

SharedPlan plan_shared(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                       const Tiling& tiling) {
  const bool paired = pairs_rows(problem, tiling.k_splits);
  SharedPlan plan{lay_out_stage(problem, geometry, round_up(tiling.tile_rows, paired ? 16 : 8),
                                steps_of(problem.weight), tables_of(problem, geometry)),
                  lay_out_stage(problem, kShrink, kShrink.rows(), 1, {})};
  plan.stage_bytes = std::max(
      problem.has_base() ? stage_bytes(plan.tile, geometry, has_input_groups(problem.weight)) : 0,
      problem.has_adapters() ? stage_bytes(plan.item, kShrink, false) : 0);
  plan.stages = ring_stages(problem, device, geometry, tiling, plan.stage_bytes);
  return plan;
}

int finish_shared_bytes(const DeviceInfo& device, Geometry geometry) {
  if (!shares_sm(device)) return device.max_shared_bytes;
  // Deep tiles get more: their stages are larger, and their few tokens need little room for B.
  return (device.max_shared_bytes - kReservedSharedBytes) / (geometry == kWide ? 2 : 3);
}

}  // namespace linfuse::cuda::stream
