// The wgmma kernel's offer: the tiling that a model of its time likes best.
#include <cmath>
#include <limits>

#include "cuda/common/candidates.h"
#include "cuda/common/kernels.h"
#include "cuda/formats/tuned.h"
#include "cuda/lora/segmented/inputs.h"
#include "cuda/sm90/cost.h"
#include "cuda/sm90/run.h"

namespace linfuse::cuda {
namespace sm90 {
namespace {

Tiling completed(const Problem& problem, Tiling tiling, const Schedule& schedule) {
  tiling.workers = schedule.workers;
  tiling.stages = schedule.stages;
  tiling.multicast = schedule.geometry.multicast;
  tiling.transposed = schedule.geometry.transposed();
  if (problem.has_adapters()) tiling.shrink = schedule.shrink.place;
  return tiling;
}

bool splits_too_far(const Tiling& tiling, const Schedule& schedule, const DeviceInfo& device) {
  const std::int64_t tiles = schedule.block_tiles();
  if (tiling.k_splits > 2 && tiles > segmented::processors_for_large_clusters(device)) return true;
  // Over several rounds, these measure up to 13% slower than whole tiles.
  return tiling.k_splits > 1 && tiling.tile_tokens > kNarrowTokens && tiles > device.processors;
}

Tiling best_tiling(const Problem& problem, const DeviceInfo& device,
                   std::vector<Tiling>* all = nullptr) {
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const auto [schedule, time] = estimate(problem, device, tiling);
    if (splits_too_far(tiling, schedule, device)) return;
    if (all != nullptr) all->push_back(tiling);
    if (time >= least) return;
    least = time;
    best = completed(problem, tiling, schedule);
  };
  // A fourth warpgroup pays only where it hides the conversion of weights that go by once.
  const bool takes_four = steps_of(problem.weight) > 1 && problem.tokens <= kNarrowTokens;
  const int most_warpgroups = takes_four ? kMaxWarpgroups : kMaxWarpgroups - 1;
  // No other choice changes the order of a row's sums.
  const int most_splits = problem.batch_invariant ? 1 : kMaxSplits;
  for (int rows = kWarpgroupRows; rows <= most_warpgroups * kWarpgroupRows;
       rows += kWarpgroupRows) {
    if (!fits_parts(problem, rows)) continue;
    std::int64_t narrower_tiles = 0;
    for (int tokens = kMinTokens; tokens <= kWideTokens; tokens += kTokenStep) {
      if (rows != 2 * kWarpgroupRows && needs_wide_kernel(problem, tokens)) break;
      const std::int64_t tiles = ceil_div(problem.tokens, tokens);
      if (tiles == narrower_tiles && !transposes(has_block_scales(problem), tokens, rows)) continue;
      narrower_tiles = tiles;
      for (int splits = 1; splits <= most_splits; ++splits) consider({tokens, rows, splits});
    }
  }
  return best;
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  ScratchCarver carver;
  const segmented::Inputs inputs(problem, carver);
  return {.tiling = best_tiling(problem, device), .scratch_bytes = carver.bytes()};
}

void run_tiling(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
                void* scratch, Stream stream) {
  const auto place = tiling.shrink.value_or(ShrinkPlace::kBefore);
  run(problem, Schedule(problem, device, tiling, place), scratch, stream);
}

}  // namespace

}  // namespace sm90

std::vector<Offer> wgmma_candidates(const Problem& problem, const DeviceInfo& device) {
  std::vector<Tiling> all;
  sm90::best_tiling(problem, device, &all);
  const std::size_t scratch_bytes = sm90::offer(problem, device).scratch_bytes;
  std::vector<Offer> offers;
  for (const Tiling& tiling : all) {
    for (const auto place : {ShrinkPlace::kBefore, ShrinkPlace::kBeside, ShrinkPlace::kApart}) {
      if (place != ShrinkPlace::kBefore && !problem.has_adapters()) break;
      const auto [schedule, time] = sm90::estimate(problem, device, tiling, place);
      if (!std::isfinite(time)) continue;
      offers.push_back({.tiling = sm90::completed(problem, tiling, schedule),
                        .scratch_bytes = scratch_bytes,
                        .microseconds = time});
    }
  }
  return offers;
}

const Kernel kWgmma{"cuda_wgmma", DeviceType::kCuda, sm90::offer, sm90::run_tiling};

}  // namespace linfuse::cuda
