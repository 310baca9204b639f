#include "cuda/decode/sizes.h"

#include <algorithm>

#include "core/code_layout.h"

namespace linfuse::cuda::decode {
namespace {

constexpr int kReservedPerBlock = 1024;

/// Whether launches overlap, and a multiprocessor has the room for two useful blocks.
bool shares_multiprocessor(const DeviceInfo& device) {
  return device.capability >= 90 && device.max_shared_bytes > 200 * 1024;
}

int stream_shared_bytes(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                        int k_splits) {
  if (!shares_multiprocessor(device)) return device.max_shared_bytes;
  const int both = device.max_shared_bytes - kReservedPerBlock;
  if (!problem.has_base()) return both / 2;
  if (needs_finish(problem, k_splits)) return both - finish_shared_bytes(device, geometry);
  // Our own weights fill a whole ring while the previous launch drains. The caller's cannot be read
  // that early, and gain more from a block that is already in place.
  return problem.weight.format == Format::kDense ? both / 2 : device.max_shared_bytes;
}

StageLayout lay_out_stage(const Problem& problem, Geometry geometry, int weight_rows) {
  // `wgmma` reads whole tiles of tokens.
  const auto input_rows = geometry == kWide
                              ? geometry.tokens()
                              : std::min<std::int64_t>(geometry.tokens(), problem.tokens);
  return {weight_rows, static_cast<int>(input_rows), weight_rows * geometry.row_bytes()};
}

int stage_bytes(const StageLayout& layout, Geometry geometry, int steps) {
  const int boxes = layout.input_offset + layout.input_rows * 2 * geometry.inputs(steps);
  return round_up(std::max(boxes, geometry.sums_bytes()), alignof(Header));
}

}  // namespace

int row_bytes(const Problem& problem) {
  return static_cast<int>(problem.weight.format == Format::kInt8 ? int8_row_bytes(problem.k)
                                                                 : 2 * problem.k);
}

int steps_of(const Problem& problem) { return problem.weight.format == Format::kInt8 ? 2 : 1; }

int k_stages(const Problem& problem, Geometry geometry) {
  return ceil_div(row_bytes(problem), geometry.row_bytes());
}

bool needs_finish(const Problem& problem, int k_splits) {
  return problem.has_adapters() || k_splits > 1;
}

bool pairs_rows(const Problem& problem, int k_splits) { return problem.gated() && k_splits == 1; }

SharedPlan plan_shared(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                       const Tiling& tiling) {
  const bool paired = pairs_rows(problem, tiling.k_splits);
  SharedPlan plan{lay_out_stage(problem, geometry, round_up(tiling.tile_rows, paired ? 16 : 8)),
                  lay_out_stage(problem, kShrink, kShrink.rows())};
  plan.stage_bytes =
      std::max(problem.has_base() ? stage_bytes(plan.tile, geometry, steps_of(problem)) : 0,
               problem.has_adapters() ? stage_bytes(plan.item, kShrink, 1) : 0);
  const int room = stream_shared_bytes(problem, device, geometry, tiling.k_splits) -
                   static_cast<int>(sizeof(Header));
  plan.stages = std::min(room / plan.stage_bytes, kMaxStages);
  return plan;
}

int finish_shared_bytes(const DeviceInfo& device, Geometry geometry) {
  if (!shares_multiprocessor(device)) return device.max_shared_bytes;
  // Deep stages hold much x, and the few tokens that they suit bring little B.
  return (device.max_shared_bytes - kReservedPerBlock) / (geometry == kWide ? 2 : 3);
}

}  // namespace linfuse::cuda::decode
