// `add_lora` for many tokens: the segmented shrink, then the expand.
#include "cuda/common/kernels.h"
#include "cuda/common/runtime.h"
#include "cuda/lora/segmented/inputs.h"

namespace linfuse::cuda {
namespace lora::segmented {
namespace {

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (problem.has_base()) return refuse("is for add_lora");
  if (const char* reason = unsupported(problem, device)) return refuse(reason);
  ScratchCarver carver;
  const Inputs inputs(problem, carver);
  return {.tiling = {.shrink = ShrinkPlace::kBefore}, .scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& /*tiling*/, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  const Inputs inputs(problem, carver);
  const Problem prepared = inputs.prologue().run(problem, stream);
  const ShrinkLaunch how = plan_shrink(problem, device, ShrinkPlace::kBefore, device.processors);
  launch_shrink(prepared, inputs.shrunk(), how, {}, stream);
  launch_expand(prepared, inputs.shrunk(), device, stream);
}

}  // namespace
}  // namespace lora::segmented

const Kernel kSegmentedLora{"cuda_segmented_lora", DeviceType::kCuda, lora::segmented::offer,
                            lora::segmented::run};

}  // namespace linfuse::cuda
