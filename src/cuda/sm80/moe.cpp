// `moe` on the mma kernel: route, the two layers over one list of tiles, and the weighted sum.
#include <cmath>

#include "cuda/common/kernels.h"
#include "cuda/experts/sum.h"
#include "cuda/sm80/layer.h"

namespace linfuse::cuda {
namespace sm80 {
namespace {

/// Few experts then need a second tile, if the router has no favourites.
int shape_of(const MoeProblem& p) {
  const double mean = static_cast<double>(p.pairs()) / p.experts;
  const auto usual = static_cast<std::int64_t>(mean + 2 * std::sqrt(mean));
  return shape_for(std::min(usual, p.tokens),
                   has_fp8_inputs(p.up.weight) || has_fp8_inputs(p.down.weight));
}

/// So few pairs seldom share an expert, and two that do share its weights in L2.
bool is_worth_sorting(const MoeProblem& p) { return p.tokens > 1 && p.pairs() > p.experts / 4; }

class Experts {
 public:
  Experts(const MoeProblem& problem, const DeviceInfo& device, ScratchCarver& carver)
      : problem_(problem),
        shape_(shape_of(problem)),
        routing_(is_worth_sorting(problem)
                     ? experts::carve_routing(problem, tile_tokens(), tile_tokens(), carver)
                     : experts::Routing{}),
        hidden_(experts::carve_hidden(problem, problem.pairs(), carver)),
        outputs_(experts::carve_outputs(problem, problem.pairs(), carver)),
        up_(up(), pairs(),
            {.shape = shape_, .usual_tiles = usual_tiles(), .pairs_per_input = problem.choices},
            device, carver),
        down_(down(), pairs(), {.shape = shape_, .usual_tiles = usual_tiles(), .settled = true},
              device, carver) {}

  [[nodiscard]] Tiling tiling() const { return up_.tiling(); }

  void run(const DeviceInfo& device, Stream stream) const {
    if (sorts()) experts::launch_route(problem_, routing_, stream);
    up_.run(device, stream);
    down_.run(device, stream);
    experts::launch_sum(problem_, outputs_, nullptr, stream);
  }

 private:
  [[nodiscard]] int tile_tokens() const { return kShapes[shape_].tokens; }
  [[nodiscard]] bool sorts() const { return routing_.tile_count > 0; }

  /// One for each expert that uniform routing would use.
  [[nodiscard]] std::int64_t usual_tiles() const {
    const double idle = std::pow(1 - 1.0 / problem_.experts, static_cast<double>(problem_.pairs()));
    return sorts() ? std::llround(problem_.experts * (1 - idle)) : problem_.pairs();
  }

  [[nodiscard]] Pairs pairs() const {
    const auto count = static_cast<int>(problem_.pairs());
    return {.count = count,
            .tile_tokens = sorts() ? tile_tokens() : 1,
            .tile_count = sorts() ? routing_.tile_count : count,
            .experts = problem_.experts,
            .choices = problem_.choices,
            .tiles = routing_.tiles,
            .members = routing_.members,
            .expert_ids = problem_.expert_ids};
  }

  [[nodiscard]] Problem up() const {
    Problem layer = problem_.up;
    layer.out = hidden_;
    return layer;
  }

  [[nodiscard]] Problem down() const {
    Problem layer = problem_.down;
    layer.tokens = problem_.pairs();
    layer.x = hidden_;
    layer.out = outputs_;
    return layer;
  }

  const MoeProblem& problem_;
  int shape_;
  experts::Routing routing_;
  Rows hidden_;
  Rows outputs_;
  Layer up_;
  Layer down_;
};

Offer offer(const MoeProblem& problem, const DeviceInfo& device) {
  if (problem.choices == 0) return refuse("needs at least one choice");
  for (const Problem* layer : {&problem.up, &problem.down}) {
    if (const char* reason = unsupported(*layer, problem.pairs(), device)) return refuse(reason);
  }
  ScratchCarver carver;
  const Experts experts(problem, device, carver);
  return {.tiling = experts.tiling(), .scratch_bytes = carver.bytes()};
}

void run(const MoeProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  Experts(problem, device, carver).run(device, stream);
}

}  // namespace
}  // namespace sm80

const MoeKernel kMoeMma{"cuda_mma", DeviceType::kCuda, sm80::offer, sm80::run};

}  // namespace linfuse::cuda
