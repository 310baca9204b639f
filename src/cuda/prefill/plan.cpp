// The wgmma kernel's offer: the tiling that a model of its time likes best.
#include "cuda/prefill/plan.h"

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

/// Limits that are close to each other cost more than either.
double blend(double a, double b, double c) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt(sixth_power(a) + sixth_power(b) + sixth_power(c)));
}

/// Fitted to an H100, and good to about 10%. It only has to rank tilings.
double microseconds(const Problem& problem, const DeviceInfo& device, const Schedule& schedule) {
  constexpr double kCyclesPerUs = 1755;
  constexpr double kMemoryBytesPerUs = 3.1e6;
  constexpr double kL2BytesPerUs = 12e6;
  const Geometry& geometry = schedule.geometry;
  const double tokens = geometry.tokens;
  // A last round that leaves multiprocessors idle runs at a higher clock.
  const double load = static_cast<double>(schedule.block_tiles()) / device.processors;
  const double rounds = 0.94 * std::ceil(load) + 0.06 * std::max(load, 1.0);
  const double stages = schedule.split_stages;

  // A panel takes one warpgroup's latency, the time to issue all their instructions, or the time
  // that all hold the tensor cores.
  const double latency = (problem.weight.format == Format::kInt4 ? 260 : 230) + 0.73 * tokens;
  const double cycles = geometry.panels * blend(latency, geometry.groups * (150 + 0.8 * tokens),
                                                geometry.groups * 2 * tokens);
  // Weights stream more slowly when several blocks want them.
  const double weight_bytes = static_cast<double>(problem.n) * weight_row_bytes(problem) *
                              (schedule.token_tiles > 1 ? 1.2 : 1);
  const double mainloops =
      blend(rounds * stages * cycles / kCyclesPerUs, weight_bytes / kMemoryBytesPerUs,
            schedule.block_tiles() * stages * geometry.stage_bytes() / kL2BytesPerUs);

  const double area = geometry.groups * tokens / 256;
  const double output = geometry.splits_k() ? 0.7 + 0.33 * geometry.k_splits + 2.7 * area
                                            : (geometry.shared_inputs ? 1.37 : 0.7) + 1.6 * area;
  if (!problem.has_adapters()) return mainloops + rounds * output;
  const double expand = geometry.splits_k() ? 3.1 : 2.6;
  return mainloops + rounds * (output + expand) + (schedule.beside_shrink ? 0 : 1.6);
}

bool is_plain_product(const Problem& problem) {
  return problem.weight.format == Format::kDense && !problem.has_adapters() &&
         problem.bias.data == nullptr && problem.activation == Activation::kNone &&
         !problem.gated() && problem.residual.data == nullptr && problem.weight.part_count == 1 &&
         problem.out.dtype == problem.x.dtype && can_map(problem.x, problem.k) &&
         can_map(problem.out, problem.n);
}

/// Where nothing is fused, cuBLASLt measures up to 25% faster. But it is level on the tokens of a
/// decode step, and up to 12% slower on one tile of tokens with a large weight.
bool cublaslt_is_faster(const Problem& problem) {
  constexpr int kLargeSide = 8192;
  const bool is_large = std::max(problem.k, problem.n) >= kLargeSide;
  return is_plain_product(problem) && problem.tokens > (is_large ? kNarrowTokens : kMinTokens);
}

Tiling best_tiling(const Problem& problem, const DeviceInfo& device) {
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const Schedule schedule(problem, device, tiling);
    if (!schedule.feasible()) return;
    if (tiling.k_splits > 2 && schedule.block_tiles() > processors_for_large_clusters(device))
      return;
    // Over several rounds, these measure up to 13% slower than whole tiles.
    const bool wide_split = tiling.k_splits > 1 && tiling.tile_tokens > kNarrowTokens;
    if (wide_split && schedule.block_tiles() > device.processors) return;
    const double time = microseconds(problem, device, schedule);
    if (time >= least) return;
    least = time;
    best = tiling;
    best.workers = workers_of(schedule, device);
  };
  for (int rows = kGroupRows; rows <= kMaxGroups * kGroupRows; rows += kGroupRows) {
    if (!fits_parts(problem, rows)) continue;
    const int most_tokens = rows == 2 * kGroupRows ? kWideTokens : kNarrowTokens;
    std::int64_t narrower_tiles = 0;
    for (int tokens = kMinTokens; tokens <= most_tokens; tokens += kTokenStep) {
      const std::int64_t tiles = ceil_div(problem.tokens, tokens);
      if (tiles == narrower_tiles || loses_bits(problem.weight, tokens)) continue;
      narrower_tiles = tiles;
      for (int splits = 1; splits <= kMaxSplits; ++splits) consider({tokens, rows, splits});
    }
  }
  return best;
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = refusal(problem, device)) return refuse(reason);
  ScratchCarver carver;
  const Inputs inputs(problem, carver);
  return {.deferral =
              cublaslt_is_faster(problem) ? "leaves a plain dense product to cuBLASLt" : nullptr,
          .tiling = best_tiling(problem, device),
          .scratch_bytes = carver.bytes()};
}

}  // namespace

const char* refusal(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return "needs a base weight";
  if (const char* reason = untuned_format(problem)) return reason;
  if (const char* reason = unsupported(problem, device)) return reason;
  for (int part = 0; part < problem.weight.part_count; ++part) {
    if (!can_map(rows_of_part(problem, part), weight_row_bytes(problem))) {
      return "needs the weight's rows aligned to 16 bytes";
    }
  }
  return fits_parts(problem, kGroupRows) ? nullptr : "needs parts in multiples of 32 rows";
}

}  // namespace prefill

const Kernel kWgmma{"cuda_wgmma", DeviceType::kCuda, prefill::offer, prefill::run};

}  // namespace linfuse::cuda
