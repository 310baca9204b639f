#include "dispatch/planner.h"

#include <algorithm>
#include <type_traits>

#include "core/scratch.h"
#include "dispatch/kernel_list.h"
#include "dispatch/recent_choices.h"

namespace linfuse {
namespace {

template <class P>
Offer ask(const KernelOf<P>& kernel, const P& problem, const DeviceInfo& device) {
  if (kernel.device != device.type) {
    return refuse(kernel.device == DeviceType::kCpu ? "runs on the CPU" : "runs on a CUDA device");
  }
  // An empty output launches nothing, whichever kernel is named for it.
  if (problem.empty()) return {};
  return kernel.offer(problem, device);
}

const char* objection(const Offer& offer) {
  return offer.refusal != nullptr ? offer.refusal : offer.deferral;
}

template <class P>
ChoiceOf<P> accept(const KernelOf<P>& kernel, const Offer& offer) {
  const std::size_t slack = offer.scratch_bytes > 0 ? ScratchCarver::kAlignment : 0;
  return {&kernel, offer.tiling, offer.scratch_bytes + slack};
}

template <class P>
const KernelOf<P>& find_kernel(const Check& check, std::string_view name) {
  for (const auto* kernel : kernel_list<P>()) {
    if (kernel->name == name) return *kernel;
  }
  std::string names;
  for (const auto* kernel : kernel_list<P>()) {
    names += concat(names.empty() ? "" : ", ", kernel->name);
  }
  check.fail("kernel is '", name, "', expected one of ", names);
}

}  // namespace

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

template <class P>
ChoiceOf<P> choose_afresh(const Check& check, const P& problem, const DeviceInfo& device,
                          std::string_view forced) {
  if (!forced.empty()) {
    const auto& kernel = find_kernel<P>(check, forced);
    const Offer offer = ask(kernel, problem, device);
    if (offer.refusal != nullptr) {
      check.fail("kernel '", forced, "' cannot run this call: ", offer.refusal);
    }
    return accept(kernel, offer);
  }
  for (const auto* kernel : kernel_list<P>()) {
    const Offer offer = ask(*kernel, problem, device);
    if (objection(offer) == nullptr) return accept(*kernel, offer);
  }
  check.fail("the input is on ", problem.device,
             ", expected a device that this build has kernels for");
}

template <class P>
ChoiceOf<P> choose(const Check& check, const P& problem, const DeviceInfo& device,
                   std::string_view forced) {
  const auto search = [&] { return choose_afresh(check, problem, device, forced); };
  if constexpr (std::is_same_v<P, Problem>) {
    // The CPU's offers take less time than a look-up.
    if (device.type == DeviceType::kCuda && forced.empty()) {
      thread_local RecentChoices recent;
      return recent.get(problem, device, search);
    }
  }
  return search();
}

std::size_t max_scratch_bytes(const Check& check, Problem problem, const DeviceInfo& device,
                              std::string_view forced) {
  std::size_t most = 0;
  for (; problem.tokens > 0; --problem.tokens) {
    most = std::max(most, choose_afresh(check, problem, device, forced).scratch_bytes);
  }
  // One row has no stride of its own, and so may be aligned otherwise.
  problem.tokens = 1;
  problem.x.stride = problem.k;
  problem.out.stride = problem.residual.stride = problem.columns();
  return std::max(most, choose_afresh(check, problem, device, forced).scratch_bytes);
}

template <class P>
Explanation explain(const Check& check, const P& problem, const DeviceInfo& device,
                    std::string_view forced) {
  const auto choice = choose(check, problem, device, forced);
  Explanation explanation{.kernel = std::string(choice.kernel->name),
                          .tiling = tiling_text(choice.tiling),
                          .scratch_bytes = choice.scratch_bytes};
  for (const auto* kernel : kernel_list<P>()) {
    if (kernel == choice.kernel) continue;
    const char* reason = objection(ask(*kernel, problem, device));
    if (reason == nullptr) {
      reason = forced.empty() ? "comes later in the list" : "another kernel was asked for by name";
    }
    explanation.rejected.push_back({std::string(kernel->name), reason});
  }
  return explanation;
}

template Choice choose_afresh(const Check&, const Problem&, const DeviceInfo&, std::string_view);
template Choice choose(const Check&, const Problem&, const DeviceInfo&, std::string_view);
template ChoiceOf<MatmulProblem> choose(const Check&, const MatmulProblem&, const DeviceInfo&,
                                        std::string_view);
template Explanation explain(const Check&, const Problem&, const DeviceInfo&, std::string_view);
template Explanation explain(const Check&, const MatmulProblem&, const DeviceInfo&,
                             std::string_view);

}  // namespace linfuse
