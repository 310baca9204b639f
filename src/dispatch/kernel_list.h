#pragma once

#include <span>

#include "core/kernel.h"

namespace linfuse {

/// Every kernel, most specialised first. Each device's last one takes any problem.
std::span<const Kernel* const> kernel_list();

}  // namespace linfuse
