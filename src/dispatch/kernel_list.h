#pragma once

#include <span>

#include "core/kernel.h"
#include "matmul/problem.h"

namespace linfuse {

/// Every kernel, most specialised first. Each device's last one takes any problem.
template <class P = Problem>
std::span<const KernelOf<P>* const> kernel_list();

template <>
std::span<const Kernel* const> kernel_list();
template <>
std::span<const MatmulKernel* const> kernel_list();

}  // namespace linfuse
