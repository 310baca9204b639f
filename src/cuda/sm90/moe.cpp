// `moe` on the wgmma kernel: route, gather, the two layers over the sorted pairs, and the sum. The
// layers see each place as a token, and each pair's slot as its adapter id.
#include <cmath>

#include "cuda/common/kernels.h"
#include "cuda/experts/gather.h"
#include "cuda/experts/sum.h"
#include "cuda/lora/segmented/inputs.h"
#include "cuda/sm90/run.h"

namespace linfuse::cuda {
namespace sm90 {
namespace {

/// Few experts then need a second tile, if the router has no favourites.
int tile_tokens_for(const MoeProblem& problem) {
  const double mean = static_cast<double>(problem.pairs()) / problem.experts;
  const double usual = std::min(mean + 2.5 * std::sqrt(mean), static_cast<double>(problem.tokens));
  const auto tokens = static_cast<int>(std::clamp<double>(usual, kMinTokens, kWideTokens));
  return round_up(tokens, kTokenStep);
}

/// The tile of rows whose rounds end soonest. A round also takes about as long as 32 more rows.
Schedule schedule_of(const Problem& layer, const MoeProblem& problem,
                     const experts::Routing& routing, const DeviceInfo& device) {
  const std::int64_t token_tiles =
      std::max<std::int64_t>(std::min<std::int64_t>(problem.experts, problem.pairs()),
                             problem.pairs() / routing.tile_tokens);
  const auto cost = [&](int rows) {
    return ceil_div(token_tiles * ceil_div(layer.n, rows), device.processors) * (rows + 32);
  };
  Schedule best(layer, device, {routing.tile_tokens, 2 * kWarpgroupRows, 1});
  for (const int rows : {3 * kWarpgroupRows, 4 * kWarpgroupRows}) {
    const Schedule taller(layer, device, {routing.tile_tokens, rows, 1});
    if (taller.feasible() && cost(rows) <= cost(best.geometry.rows())) best = taller;
  }
  best.token_tiles = routing.tile_count;
  const int blocks = best.geometry.blocks();
  best.workers = std::min(best.block_tiles(), device.processors / blocks * blocks);
  // All of the shrink's blocks should start at once, but for the last windows', which are empty.
  const std::int64_t padding =
      std::min<std::int64_t>(problem.experts, problem.pairs()) * kTokenStep;
  const std::int64_t usual_places = problem.pairs() + padding * 6 / 10;
  const auto processors = static_cast<int>(2 * device.processors * layer.tokens / usual_places);
  best.shrink = {ShrinkPlace::kBefore, processors, true, 1, segmented::kHalfSmBytes};
  return best;
}

class Experts {
 public:
  Experts(const MoeProblem& problem, int tile_tokens, ScratchCarver& carver)
      : problem_(problem),
        routing_(experts::carve_routing(problem, tile_tokens, kTokenStep, carver)),
        prologue_(problem.up, {.copy = needs_aligning(problem.up), .base = true}, carver),
        up_(by_slot(experts::carve_sorted(problem.up, routing_, carver))),
        up_shrunk_(segmented::carve_shrunk(up_, carver)),
        down_(carve_down(carver)),
        down_inputs_(down_, carver) {
    up_.out = down_.x;
  }

  [[nodiscard]] const Problem& up() const { return up_; }
  [[nodiscard]] const Problem& down() const { return down_; }
  [[nodiscard]] Schedule schedule(const Problem& layer, const DeviceInfo& device) const {
    return schedule_of(layer, problem_, routing_, device);
  }

  void run(const DeviceInfo& device, Stream stream) const {
    const Problem unsorted = prologue_.run(problem_.up, stream);
    experts::launch_route(problem_, routing_, stream);
    // Down's prologue reads every place.
    const bool has_prologue = down_.weight.quantizes_inputs || down_.k % 8 != 0;
    experts::launch_gather(unsorted, up_, routing_, problem_.choices,
                           has_prologue ? down_.x : Rows{}, stream);
    launch_experts(up_, schedule(up_, device), up_shrunk_, routing_.tiles, stream);
    launch_experts(down_inputs_.prologue().run(down_, stream), schedule(down_, device),
                   down_inputs_.shrunk(), routing_.tiles, stream);
    experts::launch_sum(problem_, down_.out, routing_.places, stream);
  }

 private:
  [[nodiscard]] Problem by_slot(Problem layer) const {
    layer.adapters.ids = experts::slots_of(routing_);
    layer.batch_invariant = true;  // or a pair's bits would depend on its place
    return layer;
  }

  [[nodiscard]] Problem carve_down(ScratchCarver& carver) const {
    Problem layer = by_slot(problem_.down);
    layer.tokens = routing_.place_count;
    layer.x = experts::carve_hidden(problem_, layer.tokens, carver);
    layer.out = experts::carve_outputs(problem_, layer.tokens, carver);
    return layer;
  }

  const MoeProblem& problem_;
  experts::Routing routing_;
  Prologue prologue_;
  Problem up_;
  segmented::Shrunk up_shrunk_;
  Problem down_;
  segmented::Inputs down_inputs_;
};

Offer offer(const MoeProblem& problem, const DeviceInfo& device) {
  if (problem.choices == 0) return refuse("needs at least one choice");
  for (Problem layer : {problem.up, problem.down}) {
    if (layer.weight.places != nullptr) return refuse("needs the inputs in their own order");
    if (layer.n == 0 || layer.n > INT32_MAX / 2 / problem.experts) {
      return refuse("needs from 1 to 2^30 rows of W");
    }
    layer.tokens = problem.pairs() + kTokenStep * problem.experts;
    if (const char* reason = unsupported(layer, device)) return refuse(reason);
  }
  const int tile_tokens = tile_tokens_for(problem);
  ScratchCarver carver;
  const Experts experts(problem, tile_tokens, carver);
  const Schedule up = experts.schedule(experts.up(), device);
  return {
      .tiling = {tile_tokens, up.geometry.rows(), 1, up.workers, up.stages, up.geometry.multicast},
      .scratch_bytes = carver.bytes()};
}

void run_experts(const MoeProblem& problem, const DeviceInfo& device, const Tiling& tiling,
                 void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  Experts(problem, tiling.tile_tokens, carver).run(device, stream);
}

}  // namespace
}  // namespace sm90

const MoeKernel kMoeWgmma{"cuda_wgmma", DeviceType::kCuda, sm90::offer, sm90::run_experts};

}  // namespace linfuse::cuda
