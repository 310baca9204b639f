// Choosing a kernel: pure functions of a problem and a description of its device.
#pragma once

#include <string_view>

#include "core/check.h"
#include "core/kernel.h"
#include "core/moe_problem.h"

namespace linfuse {

template <class P>
struct ChoiceOf {
  const KernelOf<P>* kernel = nullptr;
  Tiling tiling;
  /// With room to align the caller's pointer.
  std::size_t scratch_bytes = 0;
};

using Choice = ChoiceOf<Problem>;

/// The first kernel of the list that neither refuses nor defers, or none.
template <class P>
ChoiceOf<P> first_taker(const P& problem, const DeviceInfo& device);

/// The same, from this thread's memory if it has been asked before.
Choice remembered_taker(const Problem& problem, const DeviceInfo& device);

/// That kernel, or the one named `forced`. It throws if there is none.
template <class P>
ChoiceOf<P> choose(const Check& check, const P& problem, const DeviceInfo& device,
                   std::string_view forced = {});

/// Over the problem's first token, its first two, and so on. Fewer tokens may need more.
std::size_t max_scratch_bytes(const Check& check, Problem problem, const DeviceInfo& device,
                              std::string_view forced = {});
std::size_t max_scratch_bytes(const Check& check, MoeProblem problem, const DeviceInfo& device,
                              std::string_view forced = {});

/// Why each other kernel was not chosen.
template <class P>
std::vector<Explanation::Rejection> rejections(const P& problem, const DeviceInfo& device,
                                               const KernelOf<P>& chosen);

std::string tiling_text(const Tiling& tiling);

}  // namespace linfuse
