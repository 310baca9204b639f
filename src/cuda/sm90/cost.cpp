// The constants are fitted to an H100, on 15 layers of five models at 16 to 2049 tokens, so that
// the schedule that comes first is seldom slow: on average it is 1 to 3% behind the fastest.
#include "cuda/sm90/cost.h"

#include <bit>
#include <cmath>
#include <limits>

#include "cuda/formats/tuned.h"

namespace linfuse::cuda::sm90 {
namespace {

constexpr double kCyclesPerUs = 1755;
constexpr double kMemoryBytesPerUs = 3.2e6;
constexpr double kL2BytesPerUs = 11e6;
constexpr double kBlockBytesPerCycle = 70;
/// From the release of a stage until it is full again.
constexpr double kRefillUs = 1.6;
/// Until the shrink has grouped its tokens.
constexpr double kRoutingUs = 2.2;

/// Limits that are close to each other cost more than either.
template <class... Limits>
double blend(Limits... limits) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt((sixth_power(limits) + ...)));
}

/// Of a tile, with 1 for 128 rows by 128 tokens.
double area_of(const Geometry& geometry) { return geometry.warpgroups * geometry.tokens / 256.0; }

/// To add up fp8's second sums. The figures for W8A8 are fitted to Llama-3-8B's layers alone.
double promotion_cycles(const Problem& problem, const Geometry& geometry) {
  if (!promotes(problem.weight)) return 0;
  return (geometry.has_input_groups && !geometry.transposed() ? 1.6 : 0.6) * geometry.tokens;
}

/// To convert a panel, beyond what int4 in long groups takes. The 4-bit floats' are fitted.
double conversion_cycles(const Problem& problem) {
  const Variant variant = variant_of(problem).value();
  if (variant == Variant::kMxfp4 || variant == Variant::kInt4ShortGroups) return 55;
  if (variant == Variant::kNvfp4) return 80;
  return variant == Variant::kNf4 || variant == Variant::kInt4Groups ? 110 : 0;
}

/// A stage takes one warpgroup's latency, the time to issue all their instructions, the time that
/// all hold the tensor cores, or that of its bytes.
double stage_us(const Problem& problem, const Schedule& schedule) {
  const Geometry& geometry = schedule.geometry;
  const bool four_bits = info_of(problem.weight.format).bits == 4;
  const double tokens = geometry.tokens;
  const double products = geometry.panels * geometry.warpgroups;
  const double adding = promotion_cycles(problem, geometry);
  const double converting = conversion_cycles(problem);
  const double cycles =
      blend(140 + geometry.panels * ((four_bits ? 170 : 68) + 0.67 * tokens + 3 * converting) +
                2 * adding,
            products * ((four_bits ? 110 : 71) + 1.4 * tokens + adding + converting),
            products * 2 * tokens, geometry.stage_bytes() / kBlockBytesPerCycle);
  return blend(cycles / kCyclesPerUs, kRefillUs / schedule.stages);
}

double mainloops_us(const Problem& problem, const Schedule& schedule, double rounds) {
  const Geometry& geometry = schedule.geometry;
  // Weights stream more slowly when several blocks want them.
  const double weight_bytes = static_cast<double>(problem.n) * weight_row_bytes(problem) *
                              (schedule.token_tiles > 1 ? 1.3 : 1);
  const double l2_bytes =
      static_cast<double>(schedule.block_tiles()) * schedule.split_stages *
      (geometry.weight_bytes() + geometry.panels * geometry.box_tokens() * kPanelBytes);
  return blend(rounds * schedule.split_stages * stage_us(problem, schedule),
               weight_bytes / kMemoryBytesPerUs, l2_bytes / kL2BytesPerUs);
}

double transposition_us(const Geometry& geometry) {
  return geometry.transposed() ? 0.3 * area_of(geometry) : 0;
}

double output_us(const Geometry& geometry) {
  if (geometry.splits_k()) return 1.9 + 0.13 * geometry.k_splits + 2.2 * area_of(geometry);
  return (geometry.multicast ? 2.4 : 1.2) + 0.8 * area_of(geometry);
}

/// For so many adapters of rank 16, as in the next two.
double expand_us(const Problem& problem, const Geometry& geometry, int adapters) {
  const double steps = adapters * (problem.gated() ? 2.0 : 1.0) / geometry.k_splits;
  return 1.1 + steps * (0.028 + 0.05 * area_of(geometry));
}

/// After its routing.
double shrink_us(const Problem& problem, const segmented::ShrinkLaunch& shrink, int adapters) {
  const segmented::Windows windows(problem);
  const int blocks = std::max(shrink.processors / windows.count, 2);
  const int segments = std::max(
      adapters, ceil_div(windows.tokens, 1 << segmented::shape_of(shrink.compact).segment_shift));
  const int largest_team = problem.batch_invariant ? 1 : 1 << shrink.cluster_shift;
  const int team = std::clamp<int>(std::bit_floor<unsigned>(blocks / segments), 1, largest_team);
  const int slices = problem.adapters.slices;
  const double rows = 16.0 * (segments * slices * team <= blocks ? 1 : slices) +
                      static_cast<double>(problem.tokens) / windows.count / segments;
  const double steps = static_cast<double>(problem.k) / 256 / team;
  return ceil_div(segments, blocks) * (1.6 + steps * (0.13 + 0.0091 * rows));
}

/// A shrink that runs before the GEMM has W8A8's prologue beside it, unless it waits for a norm.
double hidden_prologue_us(const Problem& problem) {
  return problem.weight.quantizes_inputs && !problem.has_norm() ? 3.1 : 0;
}

/// What the shrink adds to a first tile that would take `tile_us`.
double delay_us(const Problem& problem, const Schedule& schedule, double tile_us, int adapters) {
  const double shrink = shrink_us(problem, schedule.shrink, adapters);
  if (schedule.shrink.place == ShrinkPlace::kBefore) {
    return 1.11 * (kRoutingUs + shrink) - hidden_prologue_us(problem);
  }
  if (schedule.shrink.place == ShrinkPlace::kApart) {
    return blend(kRoutingUs + shrink, tile_us) - tile_us;
  }
  // A large tile leaves it few turns with the tensor cores.
  const double starved = shrink * (1 + 2.7 * area_of(schedule.geometry));
  return blend(kRoutingUs + starved, tile_us + 0.42 + 0.1 * shrink) - tile_us;
}

double microseconds(const Problem& problem, const DeviceInfo& device, const Schedule& schedule) {
  if (!schedule.feasible()) return std::numeric_limits<double>::infinity();
  // A last round that leaves SMs idle runs at a higher clock.
  const double load = static_cast<double>(schedule.block_tiles()) / device.processors;
  const double rounds = 0.87 * std::ceil(load) + 0.13 * std::max(load, 1.0);
  const double mainloops = mainloops_us(problem, schedule, rounds);
  const double base =
      mainloops + rounds * (transposition_us(schedule.geometry) + output_us(schedule.geometry));
  if (!problem.has_adapters()) return base;

  // The host never sees the ids, so it weighs a usual batch and a crowded one. Long batches are
  // mostly prompts, with fewer adapters to a window.
  const std::int64_t most = std::min<std::int64_t>(problem.adapters.slots, problem.tokens) *
                            ceil_div(problem.adapters.max_rank, 16);
  const auto added_by = [&](std::int64_t wanted) {
    const auto adapters = static_cast<int>(std::min(wanted, most));
    return rounds * expand_us(problem, schedule.geometry, adapters) +
           delay_us(problem, schedule, mainloops / rounds, adapters);
  };
  return base +
         (2 * added_by(8) + added_by(problem.tokens > segmented::kWindowTokens ? 16 : 32)) / 3;
}

}  // namespace

Estimate estimate(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
                  ShrinkPlace place) {
  const Schedule schedule(problem, device, tiling, place);
  return {schedule, microseconds(problem, device, schedule)};
}

Estimate estimate(const Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  const auto with = [&](ShrinkPlace place) { return estimate(problem, device, tiling, place); };
  if (!problem.has_adapters()) return with(ShrinkPlace::kBefore);
  return std::min(
      {with(ShrinkPlace::kBefore), with(ShrinkPlace::kBeside), with(ShrinkPlace::kApart)},
      [](const auto& a, const auto& b) { return a.microseconds < b.microseconds; });
}

}  // namespace linfuse::cuda::sm90
