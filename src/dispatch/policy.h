// Which kernel is preferred, among those that can run a problem.
#pragma once

#include "core/kernel.h"
#include "core/matmul_problem.h"
#include "core/moe_problem.h"

namespace linfuse {

/// Why `kernel`, which made this offer, leaves the problem to a later one of its list; or null.
const char* deferral(const Kernel& kernel, const Offer& offer, const Problem& problem,
                     const DeviceInfo& device);
const char* deferral(const MatmulKernel& kernel, const Offer& offer, const MatmulProblem& problem,
                     const DeviceInfo& device);
const char* deferral(const MoeKernel& kernel, const Offer& offer, const MoeProblem& problem,
                     const DeviceInfo& device);

}  // namespace linfuse
