// The decode kernels' entries in the kernel list, and the cost model that tiles them.
#include <algorithm>
#include <limits>

#include "cuda/decode/run.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace linfuse::cuda {
namespace decode {
namespace {

constexpr int kMaxDeepTokens = 16;
constexpr int kMaxWideTokens = 32;
constexpr int kMaxSplits = 16;

// Rates per multiprocessor, measured on an H100. Only their ratios matter.
constexpr double kMemoryBytesPerUs = 24'500;
constexpr double kL2BytesPerUs = 42'000;
constexpr double kStageUs = 0.25;
constexpr double kTileUs = 0.2;
constexpr double kFinishUs = 1.2;

Geometry deep_for(const Problem& problem) { return deep(problem.tokens <= 8 ? 8 : 16); }
Geometry wide_for(const Problem& problem) { return wide(problem.tokens <= 16 ? 16 : 32); }

struct Estimate {
  Tiling tiling;
  double microseconds = std::numeric_limits<double>::infinity();
};

/// The smallest tiles that take no more rounds than full ones.
Estimate estimate(const Problem& problem, const DeviceInfo& device, Geometry geometry, int splits) {
  const int blocks = device.processors;
  const std::int64_t rounds = ceil_div(ceil_div(problem.n, geometry.rows()) * splits, blocks);
  // A multiple of 8 rows fills whole sectors of the output, and pairs up for a gate.
  const auto rows = static_cast<int>(round_up(ceil_div(problem.n, rounds * blocks / splits), 8));
  const int all_stages = k_stages(problem, geometry);
  const int stages = ceil_div(all_stages, splits);

  const auto tokens = static_cast<double>(problem.tokens);
  const double stage_bytes = geometry.row_bytes() * (rows + tokens * steps_of(problem));
  const double weight_bytes = static_cast<double>(problem.n) * all_stages * geometry.row_bytes();
  const double busiest = static_cast<double>(rounds) *
                         (stages * std::max(kStageUs, stage_bytes / kL2BytesPerUs) + kTileUs);
  // The slower of memory and the busiest block sets the time, and the other still shows a little.
  const double memory = weight_bytes / blocks / kMemoryBytesPerUs;
  double time = std::max(memory, busiest) + 0.1 * std::min(memory, busiest);
  if (needs_finish(problem, splits)) {
    const double product_bytes = 4 * tokens * static_cast<double>(problem.n) * splits;
    time += kFinishUs + 2 * product_bytes / blocks / kL2BytesPerUs;
  }
  return {{geometry.tokens(), rows, splits, blocks}, time};
}

Estimate best_tiling(const Problem& problem, const DeviceInfo& device, Geometry geometry) {
  const int stages = k_stages(problem, geometry);
  Estimate best;
  for (int splits = 1; splits <= std::min(kMaxSplits, device.processors); ++splits) {
    if ((splits - 1) * ceil_div(stages, splits) >= stages) continue;  // the last would be empty
    const Estimate candidate = estimate(problem, device, geometry, splits);
    if (candidate.microseconds < best.microseconds) best = candidate;
  }
  return best;
}

const char* refusal(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return "needs a base weight";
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

Offer offer_deep(const Problem& problem, const DeviceInfo& device) {
  if (problem.tokens > kMaxDeepTokens) return refuse("takes at most 16 tokens");
  if (const char* reason = refusal(problem, device)) return refuse(reason);
  const Estimate mine = best_tiling(problem, device, deep_for(problem));
  const bool slower =
      best_tiling(problem, device, wide_for(problem)).microseconds < mine.microseconds;
  return {.deferral = slower ? "wide tiles are estimated to be faster" : nullptr,
          .tiling = mine.tiling,
          .scratch_bytes = scratch_bytes(problem, device, mine.tiling)};
}

Offer offer_wide(const Problem& problem, const DeviceInfo& device) {
  if (problem.tokens > kMaxWideTokens) return refuse("takes at most 32 tokens");
  if (const char* reason = refusal(problem, device)) return refuse(reason);
  const Tiling tiling = best_tiling(problem, device, wide_for(problem)).tiling;
  return {.tiling = tiling, .scratch_bytes = scratch_bytes(problem, device, tiling)};
}

template <Geometry (*kGeometryFor)(const Problem&)>
void run_layer(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
               void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  run(problem, device, kGeometryFor(problem), tiling, scratch, stream);
}

Offer offer_lora(const Problem& problem, const DeviceInfo& device) {
  if (problem.has_base()) return refuse("serves add_lora alone");
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  return {.tiling = {.tile_tokens = lora::kWindowTokens},
          .scratch_bytes = scratch_bytes(problem, device, {})};
}

void run_lora(const Problem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
              void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  shrink_and_finish(problem, device, LoraScratch(problem, device, carver), {}, stream);
}

}  // namespace
}  // namespace decode

const Kernel kDecodeDeep{"cuda_decode_deep", DeviceType::kCuda, decode::offer_deep,
                         decode::run_layer<decode::deep_for>};
const Kernel kDecodeWide{"cuda_decode_wide", DeviceType::kCuda, decode::offer_wide,
                         decode::run_layer<decode::wide_for>};
const Kernel kLora{"cuda_lora", DeviceType::kCuda, decode::offer_lora, decode::run_lora};

}  // namespace linfuse::cuda
