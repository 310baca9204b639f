#pragma once

#include "core/device.h"
#include "core/problem.h"

namespace linfuse::cuda::prefill {

/// Why the wgmma kernel cannot run the problem, or null.
const char* refusal(const Problem& problem, const DeviceInfo& device);

}  // namespace linfuse::cuda::prefill
