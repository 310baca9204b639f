#include "dispatch/planner.h"

#include <algorithm>
#include <type_traits>

#include "core/scratch.h"
#include "dispatch/kernel_list.h"
#include "dispatch/policy.h"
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
  if constexpr (std::is_same_v<P, Problem>) {
    if (problem.n == 0 && !kernel.name.ends_with("_reference")) return refuse("needs an output");
  }
  return kernel.offer(problem, device);
}

template <class P>
const char* objection(const KernelOf<P>& kernel, const Offer& offer, const P& problem,
                      const DeviceInfo& device) {
  if (offer.refusal != nullptr || problem.empty()) return offer.refusal;
  return deferral(kernel, offer, problem, device);
}

template <class P>
ChoiceOf<P> accept(const KernelOf<P>& kernel, const Offer& offer) {
  return {&kernel, offer.tiling, ScratchCarver::with_slack(offer.scratch_bytes)};
}

/// "NAME#3" asks for the tiling that the kernel's cost model ranks third, so that
/// bench/fit_cost_models.py can time it.
template <class P>
ChoiceOf<P> force(const Check& check, const P& problem, const DeviceInfo& device,
                  std::string_view name) {
  const std::size_t mark = name.find('#');
  const KernelOf<P>* kernel = find_kernel<P>(name.substr(0, mark));
  if (kernel == nullptr) {
    std::string names;
    for (const auto* other : kernel_list<P>())
      names += concat(names.empty() ? "" : ", ", other->name);
    check.fail("kernel is '", name, "', expected one of ", names);
  }
  const Offer offer = ask(*kernel, problem, device);
  if (offer.refusal != nullptr) {
    check.fail("kernel '", name, "' cannot run this call: ", offer.refusal);
  }
  if (mark == std::string_view::npos) return accept(*kernel, offer);
  std::vector<Offer> ranked;
  if constexpr (std::is_same_v<P, Problem>) {
    if (!problem.empty()) ranked = ranked_candidates(*kernel, problem, device);
  }
  for (std::size_t rank = 1; rank <= ranked.size(); ++rank) {
    if (name.substr(mark + 1) == std::to_string(rank)) return accept(*kernel, ranked[rank - 1]);
  }
  check.fail("kernel '", name, "' cannot run this call: has ", ranked.size(), " ranked tilings");
}

const char* name_of(ShrinkPlace place) {
  switch (place) {
    case ShrinkPlace::kBefore: break;
    case ShrinkPlace::kBeside: return "beside";
    case ShrinkPlace::kApart: return "apart";
  }
  return "before";
}

}  // namespace

std::string tiling_text(const Tiling& tiling) {
  std::string text;
  const auto add = [&](const char* name, const auto& value) {
    text += concat(text.empty() ? "" : " ", name, '=', value);
  };
  if (tiling.layer != nullptr) add("layer", tiling.layer->name);
  for (const auto& [name, value] : {std::pair{"tile_tokens", tiling.tile_tokens},
                                    {"tile_rows", tiling.tile_rows},
                                    {"k_splits", tiling.k_splits},
                                    {"workers", tiling.workers},
                                    {"stages", tiling.stages}}) {
    if (value != 0) add(name, value);
  }
  if (tiling.multicast) add("multicast", "x");
  if (tiling.transposed) add("mainloop", "transposed");
  if (tiling.shrink) add("shrink", name_of(*tiling.shrink));
  return text;
}

template <class P>
ChoiceOf<P> first_taker(const P& problem, const DeviceInfo& device) {
  for (const auto* kernel : kernel_list<P>()) {
    const Offer offer = ask(*kernel, problem, device);
    if (objection(*kernel, offer, problem, device) == nullptr) return accept(*kernel, offer);
  }
  return {};
}

Choice remembered_taker(const Problem& problem, const DeviceInfo& device) {
  // The CPU's offers take less time than a look-up.
  if (device.type == DeviceType::kCpu) return first_taker(problem, device);
  thread_local RecentChoices recent;
  return recent.get(problem, device, [&] { return first_taker(problem, device); });
}

template <class P>
ChoiceOf<P> choose(const Check& check, const P& problem, const DeviceInfo& device,
                   std::string_view forced) {
  if (!forced.empty()) return force(check, problem, device, forced);
  ChoiceOf<P> choice;
  if constexpr (std::is_same_v<P, Problem>) {
    choice = remembered_taker(problem, device);
  } else {
    choice = first_taker(problem, device);
  }
  if (choice.kernel != nullptr) return choice;
  check.fail("the input is on ", problem.device,
             ", expected a device that this build has kernels for");
}

std::size_t max_scratch_bytes(const Check& check, Problem problem, const DeviceInfo& device,
                              std::string_view forced) {
  const auto bytes = [&] {
    return (forced.empty() ? first_taker(problem, device) : force(check, problem, device, forced))
        .scratch_bytes;
  };
  std::size_t most = 0;
  for (; problem.tokens > 0; --problem.tokens) most = std::max(most, bytes());
  // One row has no stride of its own, and so may be aligned otherwise.
  problem.tokens = 1;
  problem.x.stride = problem.norm.residual.stride = problem.norm.sum.stride = problem.k;
  problem.out.stride = problem.residual.stride = problem.columns();
  return std::max(most, bytes());
}

std::size_t max_scratch_bytes(const Check& check, MoeProblem problem, const DeviceInfo& device,
                              std::string_view forced) {
  const auto bytes = [&] {
    problem.up.tokens = problem.down.tokens = problem.tokens;
    return choose(check, problem, device, forced).scratch_bytes;
  };
  std::size_t most = 0;
  for (; problem.tokens > 0; --problem.tokens) most = std::max(most, bytes());
  problem.tokens = 1;
  problem.up.x.stride = problem.up.k;
  return std::max(most, bytes());
}

template <class P>
std::vector<Explanation::Rejection> rejections(const P& problem, const DeviceInfo& device,
                                               const KernelOf<P>& chosen) {
  const bool is_first = first_taker(problem, device).kernel == &chosen;
  std::vector<Explanation::Rejection> rejected;
  for (const auto* kernel : kernel_list<P>()) {
    if (kernel == &chosen) continue;
    const char* reason = objection(*kernel, ask(*kernel, problem, device), problem, device);
    if (reason == nullptr) {
      reason = is_first ? "comes later in the list" : "another kernel was asked for by name";
    }
    rejected.push_back({std::string(kernel->name), reason});
  }
  return rejected;
}

template Choice first_taker(const Problem&, const DeviceInfo&);
template Choice choose(const Check&, const Problem&, const DeviceInfo&, std::string_view);
template ChoiceOf<MatmulProblem> choose(const Check&, const MatmulProblem&, const DeviceInfo&,
                                        std::string_view);
template std::vector<Explanation::Rejection> rejections(const Problem&, const DeviceInfo&,
                                                        const Kernel&);
template std::vector<Explanation::Rejection> rejections(const MatmulProblem&, const DeviceInfo&,
                                                        const MatmulKernel&);
template ChoiceOf<MoeProblem> choose(const Check&, const MoeProblem&, const DeviceInfo&,
                                     std::string_view);
template std::vector<Explanation::Rejection> rejections(const MoeProblem&, const DeviceInfo&,
                                                        const MoeKernel&);

}  // namespace linfuse
