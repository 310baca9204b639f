// The wgmma kernel's offer: the tiling that a model of its time likes best.
#include <limits>

#include "cuda/kernels.h"
#include "cuda/prefill/inputs.h"
#include "cuda/prefill/run.h"
#include "cuda/prefill/tensor_map.h"

namespace linfuse::cuda {
namespace prefill {
namespace {

/// Whether every box of a tile lies in one part of W.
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

/// A pair that splits K has one tile. Other blocks stay, and take as few as their rounds need.
int workers_of(const Schedule& schedule, const DeviceInfo& device) {
  const int blocks = schedule.geometry.blocks();
  if (schedule.geometry.splits_k()) return schedule.block_tiles();
  const int clusters = schedule.block_tiles() / blocks;
  return blocks * ceil_div(clusters, ceil_div(clusters, device.processors / blocks));
}

double microseconds(const Problem& problem, const DeviceInfo& device, const Schedule& schedule) {
  const Geometry& geometry = schedule.geometry;
  const int rounds = ceil_div(schedule.block_tiles(), device.processors);
  const double stages = geometry.splits_k() ? schedule.k_stages / 2.0 : schedule.k_stages;
  const double cycles = std::max({2.0 * geometry.groups * geometry.tokens + 30, 250.0, geometry.stage_bytes() / 60.0});
  (void)problem;
  return rounds * (stages * cycles / 1700 + (geometry.splits_k() ? 1.5 : 0.8));
}

Tiling best_tiling(const Problem& problem, const DeviceInfo& device) {
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](Tiling tiling) {
    const Schedule schedule(problem, device, tiling);
    if (tiling.k_splits > schedule.k_stages) return;
    const double time = microseconds(problem, device, schedule);
    if (time >= least) return;
    least = time;
    best = tiling;
    best.workers = workers_of(schedule, device);
  };
  for (int rows = kGroupRows; rows <= kMaxGroups * kGroupRows; rows += kGroupRows) {
    if (!fits_parts(problem, rows)) continue;
    const int most_tokens = rows == 2 * kGroupRows ? kWideTokens : kNarrowTokens;
    for (int tokens = kMinTokens; tokens <= most_tokens; tokens += kTokenStep) {
      consider({tokens, rows, 1});
      if (tokens <= kNarrowTokens) consider({tokens, rows, 2});
    }
  }
  return best;
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return refuse("needs a base weight");
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (!can_map(rows_of_part(problem, part), problem.k)) {
      return refuse("needs the weight's rows aligned to 16 bytes");
    }
  }
  if (!fits_parts(problem, kGroupRows)) return refuse("needs parts in multiples of 32 rows");
  ScratchCarver carver;
  const Inputs inputs(problem, carver);
  return {.tiling = best_tiling(problem, device), .scratch_bytes = carver.bytes()};
}

}  // namespace
}  // namespace prefill

const Kernel kWgmma{"cuda_wgmma", DeviceType::kCuda, prefill::offer, prefill::run};

}  // namespace linfuse::cuda
