#include "dispatch/planner.h"

#include "core/scratch.h"
#include "dispatch/kernel_list.h"

namespace linfuse {
namespace {

Offer ask(const Kernel& kernel, const Problem& problem, const DeviceInfo& device) {
  if (kernel.device != device.type) {
    return refuse(kernel.device == DeviceType::kCpu ? "runs on the CPU" : "runs on a CUDA device");
  }
  // An empty output launches nothing, whichever kernel is named for it.
  if (problem.tokens == 0 || problem.n == 0) return {};
  return kernel.offer(problem, device);
}

const char* objection(const Offer& offer) {
  return offer.refusal != nullptr ? offer.refusal : offer.deferral;
}

Choice accept(const Kernel& kernel, const Offer& offer) {
  const std::size_t slack = offer.scratch_bytes > 0 ? ScratchCarver::kAlignment : 0;
  return {&kernel, offer.tiling, offer.scratch_bytes + slack};
}

const Kernel& find_kernel(const Check& check, std::string_view name) {
  for (const Kernel* kernel : kernel_list()) {
    if (kernel->name == name) return *kernel;
  }
  std::string names;
  for (const Kernel* kernel : kernel_list()) {
    names += concat(names.empty() ? "" : ", ", kernel->name);
  }
  check.fail("kernel is '", name, "', expected one of ", names);
}

std::string tiling_text(const Tiling& tiling) {
  std::string text;
  const auto add = [&](const char* name, int value) {
    if (value != 0) text += concat(text.empty() ? "" : " ", name, '=', value);
  };
  add("tile_tokens", tiling.tile_tokens);
  add("tile_rows", tiling.tile_rows);
  add("k_splits", tiling.k_splits);
  add("workers", tiling.workers);
  return text;
}

}  // namespace

Choice choose(const Check& check, const Problem& problem, const DeviceInfo& device,
              std::string_view forced) {
  if (!forced.empty()) {
    const Kernel& kernel = find_kernel(check, forced);
    const Offer offer = ask(kernel, problem, device);
    if (offer.refusal != nullptr) {
      check.fail("kernel '", forced, "' cannot run this call: ", offer.refusal);
    }
    return accept(kernel, offer);
  }
  for (const Kernel* kernel : kernel_list()) {
    const Offer offer = ask(*kernel, problem, device);
    if (objection(offer) == nullptr) return accept(*kernel, offer);
  }
  check.fail("x is on ", problem.device, ", expected a device that this build has kernels for");
}

Explanation explain(const Check& check, const Problem& problem, const DeviceInfo& device,
                    std::string_view forced) {
  const Choice choice = choose(check, problem, device, forced);
  Explanation explanation{.kernel = std::string(choice.kernel->name),
                          .tiling = tiling_text(choice.tiling),
                          .scratch_bytes = choice.scratch_bytes};
  for (const Kernel* kernel : kernel_list()) {
    if (kernel == choice.kernel) continue;
    const char* reason = objection(ask(*kernel, problem, device));
    if (reason == nullptr) {
      reason = forced.empty() ? "comes later in the list" : "another kernel was asked for by name";
    }
    explanation.rejected.push_back({std::string(kernel->name), reason});
  }
  return explanation;
}

}  // namespace linfuse
