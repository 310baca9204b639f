// `add_lora` for many tokens: the segmented shrink, then the expand.
#include "cuda/decode/run.h"
#include "cuda/kernels.h"
#include "cuda/prefill/inputs.h"
#include "cuda/runtime.h"

namespace linfuse::cuda {
namespace {

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (problem.has_base()) return refuse("is for add_lora");
  if (const char* reason = prefill::unsupported(problem, device)) return refuse(reason);
  ScratchCarver carver;
  const prefill::Inputs inputs(problem, carver);
  const bool decodes =
      problem.tokens <= lora::kWindowTokens && decode::unsupported(problem, device) == nullptr;
  return {.deferral = decodes ? "is for more than 32 tokens" : nullptr,
          .scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& /*tiling*/, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  const prefill::Inputs inputs(problem, carver);
  const Problem prepared = inputs.prepare(problem, stream);
  const prefill::ShrinkLaunch how =
      prefill::plan_shrink(problem, device, prefill::ShrinkPlace::kBefore, device.processors);
  prefill::launch_shrink(prepared, inputs.shrunk(), how, {}, stream);
  prefill::launch_expand(prepared, inputs.shrunk(), device, stream);
}

}  // namespace

const Kernel kSegmentedLora{"cuda_segmented_lora", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
