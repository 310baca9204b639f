// The wgmma kernel's offer: the tiling that a model of its time likes best.
#include <cmath>
#include <limits>

#include "cuda/formats/tuned.h"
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

/// A cluster that splits K has one tile. Other blocks stay, and take as few as their rounds need.
int workers_of(const Schedule& schedule, const DeviceInfo& device) {
  const int blocks = schedule.geometry.blocks();
  if (schedule.geometry.splits_k()) return schedule.block_tiles();
  const int clusters = schedule.block_tiles() / blocks;
  return blocks * ceil_div(clusters, ceil_div(clusters, std::max(device.processors / blocks, 1)));
}

/// Fitted to an H100, and good to about 10%. It only has to rank tilings.
double microseconds(const Problem& problem, const DeviceInfo& device, const Schedule& schedule) {
  constexpr double kCyclesPerUs = 1755;
  constexpr double kMemoryBytesPerUs = 3.1e6;
  constexpr double kL2BytesPerUs = 12.5e6;
  const Geometry& geometry = schedule.geometry;
  const double tokens = geometry.tokens;
  // A last round that leaves multiprocessors idle runs at a higher clock.
  const double load = static_cast<double>(schedule.block_tiles()) / device.processors;
  const double rounds = 0.8 * std::ceil(load) + 0.2 * std::max(load, 1.0);
  const double stages = schedule.split_stages;

  // A stage takes one warpgroup's latency, or the time that all hold the tensor cores.
  const double cycles = std::max({250 + 0.6 * tokens, geometry.groups * (165 + 0.42 * tokens),
                                  geometry.groups * (2 * tokens + 14)});
  // Weights stream a little slower when several blocks want them.
  const double weight_bytes = static_cast<double>(problem.n) * schedule.k_stages *
                              geometry.weight_row_bytes * (schedule.token_tiles > 1 ? 1.1 : 1);
  const double limits[] = {
      rounds * stages * cycles / kCyclesPerUs, weight_bytes / kMemoryBytesPerUs,
      schedule.block_tiles() * stages * geometry.stage_bytes() / kL2BytesPerUs};
  // Limits that are close to each other cost more than either.
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, 8);
  const double area = geometry.groups * tokens / 256;
  const double more_splits = std::max(geometry.k_splits - 2, 0);
  const double output = 0.4 + (geometry.splits_k() ? 0.8 + 2 * area : 1.2 * area) +
                        more_splits * (0.3 + area) +
                        (more_splits > 0 && problem.has_adapters() ? 1 : 0);
  const bool waits_for_shrink = problem.has_adapters() && !schedule.beside_shrink;
  // The shrink's share of shared memory can leave too few stages in flight.
  const bool starved = schedule.beside_shrink && schedule.stages < 6;
  return std::pow(sum, 1.0 / 8) * (starved ? 1.12 : 1) + rounds * output +
         (waits_for_shrink ? 4 : 0);
}

bool is_plain_product(const Problem& problem) {
  return problem.weight.format == Format::kDense && !problem.has_adapters() &&
         problem.bias.data == nullptr && problem.activation == Activation::kNone &&
         !problem.gated() && problem.residual.data == nullptr && problem.weight.part_count == 1 &&
         problem.out.dtype == problem.x.dtype && can_map(problem.x, problem.k) &&
         can_map(problem.out, problem.n);
}

/// Where nothing is fused, cuBLASLt measures up to 25% faster. But it is up to 15% slower on few
/// tokens of a long K, which it splits with a second launch.
bool cublaslt_is_faster(const Problem& problem, const Tiling& tiling) {
  constexpr int kLongK = 8192;
  const bool splits_better =
      tiling.k_splits > 1 && problem.tokens <= kNarrowTokens && problem.k >= kLongK;
  return is_plain_product(problem) && !splits_better;
}

Tiling best_tiling(const Problem& problem, const DeviceInfo& device) {
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const Schedule schedule(problem, device, tiling);
    if (!schedule.feasible()) return;
    if (tiling.k_splits > 2 && schedule.block_tiles() > processors_for_large_clusters(device))
      return;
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
      const int most_splits = tokens <= kNarrowTokens ? kMaxSplits : 1;
      for (int splits = 1; splits <= most_splits; ++splits) consider({tokens, rows, splits});
    }
  }
  return best;
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return refuse("needs a base weight");
  if (const char* reason = untuned_format(problem.weight)) return refuse(reason);
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (!can_map(rows_of_part(problem, part), problem.k)) {
      return refuse("needs the weight's rows aligned to 16 bytes");
    }
  }
  if (!fits_parts(problem, kGroupRows)) return refuse("needs parts in multiples of 32 rows");
  ScratchCarver carver;
  const Inputs inputs(problem, carver);
  const Tiling tiling = best_tiling(problem, device);
  return {.deferral = cublaslt_is_faster(problem, tiling)
                          ? "leaves a plain dense product to cuBLASLt"
                          : nullptr,
          .tiling = tiling,
          .scratch_bytes = carver.bytes()};
}

}  // namespace
}  // namespace prefill

const Kernel kWgmma{"cuda_wgmma", DeviceType::kCuda, prefill::offer, prefill::run};

}  // namespace linfuse::cuda
