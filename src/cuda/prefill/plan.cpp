// The wgmma kernel's offer: the tiling that a model of its time likes best.
#include "cuda/prefill/plan.h"

#include <limits>

#include "cuda/formats/tuned.h"
#include "cuda/kernels.h"
#include "cuda/prefill/cost.h"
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
  return is_plain_product(problem) && problem.tokens > (is_large ? kWideTokens : kMinTokens);
}

Tiling best_tiling(const Problem& problem, const DeviceInfo& device) {
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const auto [schedule, time] = estimate(problem, device, tiling);
    if (tiling.k_splits > 2 && schedule.block_tiles() > processors_for_large_clusters(device))
      return;
    // Over several rounds, these measure up to 13% slower than whole tiles.
    const bool wide_split = tiling.k_splits > 1 && tiling.tile_tokens > kNarrowTokens;
    if (wide_split && schedule.block_tiles() > device.processors) return;
    if (time >= least) return;
    least = time;
    best = tiling;
    best.workers = schedule.workers;
    best.variant = static_cast<int>(schedule.shrink.place);
  };
  // A fourth warpgroup pays only where it hides the conversion of weights that go by once.
  const bool takes_four = steps_of(problem.weight) > 1 && problem.tokens <= kNarrowTokens;
  const int most_groups = takes_four ? kMaxGroups : kMaxGroups - 1;
  for (int rows = kGroupRows; rows <= most_groups * kGroupRows; rows += kGroupRows) {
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

void run_tiling(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
                void* scratch, Stream stream) {
  const auto place = static_cast<ShrinkPlace>(tiling.variant);
  run(problem, Schedule(problem, device, tiling, place), scratch, stream);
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

const Kernel kWgmma{"cuda_wgmma", DeviceType::kCuda, prefill::offer, prefill::run_tiling};

}  // namespace linfuse::cuda
