// The last CUDA entry of moe's kernel list. It takes every problem.
#include "cuda/common/kernels.h"
#include "cuda/common/runtime.h"
#include "cuda/experts/sum.h"
#include "cuda/reference/layer.h"

namespace linfuse::cuda {
namespace {

struct Layers {
  Layers(const MoeProblem& problem, ScratchCarver& carver) : up(problem.up), down(problem.down) {
    up.tokens = down.tokens = problem.pairs();
    const DType dtype = up.x.dtype;
    up.out =
        down.x = {carver.take<std::byte>(down.tokens * down.k * size_of(dtype)), down.k, dtype};
    down.out = experts::carve_outputs(problem, down.tokens, carver);
    up_shrunk = carve_plain_shrunk(up, carver);
    down_shrunk = carve_plain_shrunk(down, carver);
  }

  Problem up;
  Problem down;
  float* up_shrunk;
  float* down_shrunk;
};

Offer offer(const MoeProblem& problem, const DeviceInfo& /*device*/) {
  ScratchCarver carver;
  const Layers layers(problem, carver);
  return {.scratch_bytes = carver.bytes()};
}

void run(const MoeProblem& problem, const DeviceInfo& /*device*/, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  const Layers layers(problem, carver);
  launch_plain_experts(problem, layers.up, problem.choices, layers.up_shrunk, stream);
  launch_plain_experts(problem, layers.down, 1, layers.down_shrunk, stream);
  experts::launch_sum(problem, layers.down.out, nullptr, stream);
}

}  // namespace

const MoeKernel kMoeReference{"cuda_reference", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
