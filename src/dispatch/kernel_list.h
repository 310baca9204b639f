#pragma once

#include <span>
#include <vector>

#include "core/kernel.h"
#include "core/matmul_problem.h"
#include "core/moe_problem.h"

namespace linfuse {

/// Every kernel, most specialised first. Each device's last one takes any problem.
template <class P = Problem>
std::span<const KernelOf<P>* const> kernel_list();

template <>
std::span<const Kernel* const> kernel_list();
template <>
std::span<const MatmulKernel* const> kernel_list();
template <>
std::span<const MoeKernel* const> kernel_list();

/// Null if this build has none of that name.
template <class P = Problem>
const KernelOf<P>* find_kernel(std::string_view name) {
  for (const auto* kernel : kernel_list<P>()) {
    if (kernel->name == name) return kernel;
  }
  return nullptr;
}

/// The tilings that its cost model weighs for a problem that it accepts, best first. None if it has
/// no model.
std::vector<Offer> ranked_candidates(const Kernel& kernel, const Problem& problem,
                                     const DeviceInfo& device);

}  // namespace linfuse
