// The last CUDA entry of the kernel list. It takes every problem.
#include "cuda/common/kernels.h"
#include "cuda/common/prologue.h"
#include "cuda/common/runtime.h"
#include "cuda/reference/layer.h"

namespace linfuse::cuda {
namespace {

Offer offer(const Problem& problem, const DeviceInfo& /*device*/) {
  if (problem.weight.borrowed) return refuse("reads only packed codes");
  ScratchCarver carver;
  const Prologue prologue(problem, {}, carver);
  carve_plain_shrunk(problem, carver);
  return {.scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& /*device*/, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  const Prologue prologue(problem, {}, carver);
  launch_plain_layer(prologue.run(problem, stream), {}, carve_plain_shrunk(problem, carver),
                     stream);
}

}  // namespace

const Kernel kReference{"cuda_reference", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
