// The stream kernel's entries in the kernel list, and the cost model that tiles it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "cuda/common/candidates.h"
#include "cuda/common/kernels.h"
#include "cuda/common/runtime.h"
#include "cuda/formats/tuned.h"
#include "cuda/stream/run.h"
#include "cuda/stream/tile_split.h"

namespace linfuse::cuda {
namespace stream {
namespace {

constexpr int kMaxSplits = 16;

// Per SM, measured on an H100. On other cards they only have to rank tilings.
constexpr double kMemoryBytesPerUs = 24'500;
constexpr double kL2BytesPerUs = 76'000;
/// Partial sums are written, kept and read.
constexpr double kProductBytesPerUs = 8'700;
/// From the release of a stage until it is full again.
constexpr double kRefillUs = 1.16;
/// To convert and multiply 16 rows of a deep stage, per product of 16 inputs in 32 bytes.
constexpr double kDeepStepUs = 0.051;
/// For each 8 tokens after the first.
constexpr double kMoreTokensStepUs = 0.025;
constexpr double kWideStepUs = 0.22;
constexpr double kTileUs = 0.28;
/// With weights to convert, the stream also stalls between a block's tiles.
constexpr double kDeepTurnUs = 0.56;
constexpr double kWideTurnUs = 0.24;
/// Deep blocks with several tiles start them late after the shrink.
constexpr double kDeepShrinkUs = 0.9;
constexpr double kFinishUs = 1.5;
/// Only an unsplit call can end in its first launch when no token has an adapter.
constexpr double kSplitUs = 0.15;
/// Wide stages take only 128 bytes of a row at a time, which DRAM serves more slowly.
constexpr double kWideMemoryFactor = 1.04;
constexpr double kWideStartUs = 0.22;

Geometry geometry_of(const Tiling& tiling) {
  return tiling.tile_tokens <= kMaxDeepTokens ? deep(tiling.tile_tokens, tiling.tile_rows) : kWide;
}

struct Estimate {
  Tiling tiling;
  double microseconds = std::numeric_limits<double>::infinity();
};

/// Of things that go on at once: the longest sets the time, and close ones hinder each other.
double overlapped(double first, double second, double third = 0) {
  return std::sqrt(std::hypot(first * first, second * second, third * third));
}

double stage_us(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                const Tiling& tiling) {
  const int steps = steps_of(problem.weight);
  const double step_us =
      geometry == kWide
          ? kWideStepUs
          : geometry.row_tiles * (kDeepStepUs + kMoreTokensStepUs * (geometry.token_tiles - 1));
  const auto bytes =
      static_cast<double>(geometry.row_bytes() * (tiling.tile_rows + problem.tokens * steps));
  const int stages = plan_shared(problem, device, geometry, tiling).stages;
  return overlapped(steps * step_us, bytes / kL2BytesPerUs, kRefillUs / stages);
}

/// The smallest tiles that need no more rounds than full ones.
Tiling tiling_for(const Problem& problem, Geometry geometry, int splits, int blocks) {
  const std::int64_t rounds = rounds_of(problem, {0, geometry.rows(), splits, blocks});
  const auto rows = static_cast<int>(
      round_up(ceil_div(problem.n, rounds * blocks / splits), TileSplit::kRowStep));
  return {geometry.tokens(), rows, splits, blocks};
}

/// A second block on each SM covers the first one's turns between tiles.
std::optional<Tiling> two_blocks_each(const Problem& problem, const DeviceInfo& device,
                                      Geometry geometry, const Tiling& single) {
  if (geometry.rows() != kDeepRows || !shares_sm(device) ||
      needs_finish(problem, single.k_splits)) {
    return std::nullopt;
  }
  const Tiling doubled = tiling_for(problem, geometry, single.k_splits, 2 * single.workers);
  // An odd number of tiles an SM is rounded up, and more than a quarter is too much.
  const bool adds_tiles = 2 * rounds_of(problem, doubled) > rounds_of(problem, single) * 5 / 4;
  if (adds_tiles || plan_shared(problem, device, geometry, doubled).stages < 2) return std::nullopt;
  return doubled;
}

Estimate estimate(const Problem& problem, const DeviceInfo& device, Geometry geometry, int splits) {
  const int blocks = device.processors;
  Tiling tiling = tiling_for(problem, geometry, splits, blocks);
  const std::int64_t rounds = rounds_of(problem, tiling);
  const bool wide = geometry == kWide;

  const double busiest =
      static_cast<double>(rounds) *
      (ceil_div(k_stages(problem, geometry), splits) * stage_us(problem, device, geometry, tiling) +
       kTileUs);
  const double memory = static_cast<double>(problem.n) * weight_row_bytes(problem) / blocks /
                        kMemoryBytesPerUs * (wide ? kWideMemoryFactor : 1);
  double time =
      overlapped(memory, busiest) + (wide ? kWideStartUs : 0) + (splits > 1 ? kSplitUs : 0);
  if (steps_of(problem.weight) > 1 && rounds > 1) {
    if (const auto doubled = two_blocks_each(problem, device, geometry, tiling)) {
      tiling = *doubled;
    } else {
      time += static_cast<double>(rounds - 1) * (wide ? kWideTurnUs : kDeepTurnUs);
    }
  }
  if (problem.has_adapters() && !wide && rounds > 1) time += kDeepShrinkUs;
  if (needs_finish(problem, splits)) {
    const auto product_bytes = static_cast<double>(4 * problem.tokens * problem.n * splits);
    time += kFinishUs + product_bytes / blocks / kProductBytesPerUs;
  }
  return {tiling, time};
}

Estimate best_tiling(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                     std::vector<Estimate>* all = nullptr) {
  const int stages = k_stages(problem, geometry);
  Estimate best;
  for (int splits = 1; splits <= std::min(kMaxSplits, device.processors); ++splits) {
    if ((splits - 1) * ceil_div(stages, splits) >= stages) continue;  // the last would be empty
    const Estimate candidate = estimate(problem, device, geometry, splits);
    // Tall tiles that shrink to the usual height are the usual ones again.
    if (all != nullptr && geometry_of(candidate.tiling) == geometry) all->push_back(candidate);
    if (candidate.microseconds < best.microseconds) best = candidate;
    // With tiles for four rounds, more splits only add traffic.
    if (ceil_div(problem.n, geometry.rows()) * splits >= 4 * std::int64_t{device.processors}) break;
  }
  return best;
}

Estimate best_deep_tiling(const Problem& problem, const DeviceInfo& device,
                          std::vector<Estimate>* all = nullptr) {
  const Estimate usual = best_tiling(problem, device, deep(problem.tokens, kDeepRows), all);
  const bool converts_groups = problem.weight.grouped() && !problem.weight.quantizes_inputs;
  if (most_deep_rows(problem.tokens, converts_groups, variant_of(problem).value()) == kDeepRows)
    return usual;
  const Estimate tall = best_tiling(problem, device, deep(problem.tokens, kTallRows), all);
  return tall.microseconds < usual.microseconds ? tall : usual;
}

const char* refusal(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return "needs a base weight";
  if (const char* reason = untuned_format(problem)) return reason;
  if (problem.batch_invariant) return "splits K by the batch";
  if (problem.tokens > kMaxTokens) return "takes at most 32 tokens";
  if (problem.weight.format == Format::kDense && problem.k % 8 != 0) {
    return "needs dense weights with K a multiple of 8";
  }
  for (int index = 0; index < problem.weight.part_count; ++index) {
    const WeightData::Part& part = problem.weight.parts[index];
    if (!is_aligned(part.data, 16) || part.stride_bytes % 16 != 0) {
      return "needs weight rows that start at multiples of 16 bytes";
    }
  }
  return unsupported(problem, device);
}

Offer offer_of(const Problem& problem, const DeviceInfo& device, Estimate best) {
  best.tiling.stages = plan_shared(problem, device, geometry_of(best.tiling), best.tiling).stages;
  return {.tiling = best.tiling,
          .scratch_bytes = scratch_bytes(problem, device, best.tiling),
          .microseconds = best.microseconds};
}

std::vector<Offer> offers_of(const Problem& problem, const DeviceInfo& device,
                             const std::vector<Estimate>& all) {
  std::vector<Offer> offers;
  offers.reserve(all.size());
  for (const Estimate& each : all) offers.push_back(offer_of(problem, device, each));
  std::erase_if(offers, [](const Offer& offer) { return offer.tiling.stages < 1; });
  return offers;
}

Offer offer_deep(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = refusal(problem, device)) return refuse(reason);
  if (problem.tokens > kMaxDeepTokens) return refuse("takes at most 16 tokens");
  return offer_of(problem, device, best_deep_tiling(problem, device));
}

Offer offer_wide(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = refusal(problem, device)) return refuse(reason);
  return offer_of(problem, device, best_tiling(problem, device, kWide));
}

void run_layer(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
               void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  run(problem, device, geometry_of(tiling), tiling, scratch, stream);
}

Offer offer_lora(const Problem& problem, const DeviceInfo& device) {
  if (problem.has_base()) return refuse("serves add_lora alone");
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  return {.tiling = {.tile_tokens = small_batch::kWindowTokens},
          .scratch_bytes = scratch_bytes(problem, device, {})};
}

void run_lora(const Problem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
              void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  shrink_and_finish(problem, device, LoraScratch(problem, device, carver), {}, stream);
}

}  // namespace
}  // namespace stream

std::vector<Offer> deep_candidates(const Problem& problem, const DeviceInfo& device) {
  std::vector<stream::Estimate> all;
  stream::best_deep_tiling(problem, device, &all);
  return stream::offers_of(problem, device, all);
}

std::vector<Offer> wide_candidates(const Problem& problem, const DeviceInfo& device) {
  std::vector<stream::Estimate> all;
  stream::best_tiling(problem, device, stream::kWide, &all);
  return stream::offers_of(problem, device, all);
}

const Kernel kDecodeDeep{"cuda_decode_deep", DeviceType::kCuda, stream::offer_deep,
                         stream::run_layer};
const Kernel kDecodeWide{"cuda_decode_wide", DeviceType::kCuda, stream::offer_wide,
                         stream::run_layer};
const Kernel kLora{"cuda_lora", DeviceType::kCuda, stream::offer_lora, stream::run_lora};

}  // namespace linfuse::cuda
