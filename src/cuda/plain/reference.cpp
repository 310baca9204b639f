// The last CUDA entry of the kernel list. It takes every problem.
#include "cuda/kernels.h"
#include "cuda/plain/layer.h"
#include "cuda/runtime.h"

namespace linfuse::cuda {
namespace {

Offer offer(const Problem& problem, const DeviceInfo& /*device*/) {
  ScratchCarver carver;
  carve_plain_shrunk(problem, carver);
  return {.scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& /*device*/, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  launch_plain_layer(problem, {}, carve_plain_shrunk(problem, carver), stream);
}

}  // namespace

const Kernel kReference{"cuda_reference", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
