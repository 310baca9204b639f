// What this build of the library contains.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "linfuse/export.h"

namespace linfuse {

/// The kernels of `linear` and `add_lora`, in the order in which the planner asks them.
LINFUSE_API std::vector<std::string_view> kernel_names();

/// Names and values for people to read: the version, the CUDA targets, the CPU's vector target.
LINFUSE_API std::vector<std::pair<std::string, std::string>> build_info();

}  // namespace linfuse
