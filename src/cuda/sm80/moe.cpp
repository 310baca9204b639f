// `moe` on the mma kernel: route, the two layers over one list of tiles, and the weighted sum.
#include "cuda/common/expert_sum.h"
#include "cuda/common/kernels.h"
#include "cuda/sm80/layer.h"
#include "cuda/sm80/route.h"

namespace linfuse::cuda {
namespace sm80 {
namespace {

class Experts {
 public:
  Experts(const MoeProblem& problem, int tile_tokens, ScratchCarver& carver)
      : problem_(problem),
        routing_(carve_routing(problem, tile_tokens, carver)),
        hidden_(carve_hidden(problem, carver)),
        outputs_(carve_expert_outputs(problem, carver)),
        up_(up(), routing_, problem.choices, 1, carver),
        down_(down(), routing_, 1, 1, carver) {}

  void run(const DeviceInfo& device, Stream stream) const {
    launch_route(problem_, routing_, stream);
    up_.run(device, stream);
    down_.run(device, stream);
    launch_expert_sum(problem_, outputs_, stream);
  }

 private:
  static Rows carve_hidden(const MoeProblem& problem, ScratchCarver& carver) {
    const std::int64_t stride = round_up(problem.down.k, 8);
    return {carver.take<std::uint16_t>(problem.pairs() * stride), stride, problem.up.x.dtype};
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
  Routing routing_;
  Rows hidden_;
  Rows outputs_;
  Layer up_;
  Layer down_;
};

/// Most experts then fit one tile, though they get more pairs than the mean.
int tile_tokens_for(const MoeProblem& p) {
  const std::int64_t usual = std::min(p.tokens, 3 * ceil_div(p.pairs(), p.experts) / 2);
  const bool fp8_inputs = has_fp8_inputs(p.up.weight) || has_fp8_inputs(p.down.weight);
  return std::min(narrowest_tile(usual), most_tile_tokens(fp8_inputs));
}

Offer offer(const MoeProblem& problem, const DeviceInfo& device) {
  if (problem.choices == 0) return refuse("needs at least one choice");
  for (const Problem* layer : {&problem.up, &problem.down}) {
    if (const char* reason = unsupported(*layer, problem.pairs(), device)) return refuse(reason);
  }
  const int tile_tokens = tile_tokens_for(problem);
  ScratchCarver carver;
  const Experts experts(problem, tile_tokens, carver);
  return {.tiling = {tile_tokens, geometry_of(problem.up, tile_tokens).rows()},
          .scratch_bytes = carver.bytes()};
}

void run(const MoeProblem& problem, const DeviceInfo& device, const Tiling& tiling, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  Experts(problem, tiling.tile_tokens, carver).run(device, stream);
}

}  // namespace
}  // namespace sm80

const MoeKernel kMoeMma{"cuda_mma", DeviceType::kCuda, sm80::offer, sm80::run};

}  // namespace linfuse::cuda
