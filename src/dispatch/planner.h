// Choosing a kernel: pure functions of a problem and a description of its device.
#pragma once

#include <string_view>

#include "core/check.h"
#include "core/kernel.h"

namespace linfuse {

struct Choice {
  const Kernel* kernel = nullptr;
  Tiling tiling;
  /// With room to align the caller's pointer.
  std::size_t scratch_bytes = 0;
};

/// The first kernel of the list that takes the problem, or the one named `forced`.
Choice choose(const Check& check, const Problem& problem, const DeviceInfo& device,
              std::string_view forced = {});

Explanation explain(const Check& check, const Problem& problem, const DeviceInfo& device,
                    std::string_view forced = {});

}  // namespace linfuse
