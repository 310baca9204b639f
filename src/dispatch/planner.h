// Choosing a kernel: pure functions of a problem and a description of its device.
#pragma once

#include <string_view>

#include "core/check.h"
#include "core/kernel.h"

namespace linfuse {

template <class P>
struct ChoiceOf {
  const KernelOf<P>* kernel = nullptr;
  Tiling tiling;
  /// With room to align the caller's pointer.
  std::size_t scratch_bytes = 0;
};

using Choice = ChoiceOf<Problem>;

/// The first kernel of the list that takes the problem, or the one named `forced`. `P` is Problem
/// or MatmulProblem.
template <class P>
ChoiceOf<P> choose_afresh(const Check& check, const P& problem, const DeviceInfo& device,
                          std::string_view forced = {});

/// The same, from this thread's memory if it has been asked before.
template <class P>
ChoiceOf<P> choose(const Check& check, const P& problem, const DeviceInfo& device,
                   std::string_view forced = {});

/// Over the problem's first token, its first two, and so on. Fewer tokens may need more.
std::size_t max_scratch_bytes(const Check& check, Problem problem, const DeviceInfo& device,
                              std::string_view forced = {});

template <class P>
Explanation explain(const Check& check, const P& problem, const DeviceInfo& device,
                    std::string_view forced = {});

std::string tiling_text(const Tiling& tiling);

}  // namespace linfuse
