// Every tiling that a kernel with a cost model weighs, for a problem that it accepts.
#pragma once

#include <vector>

#include "core/kernel.h"

namespace linfuse::cuda {

std::vector<Offer> deep_candidates(const Problem& problem, const DeviceInfo& device);
std::vector<Offer> wide_candidates(const Problem& problem, const DeviceInfo& device);
std::vector<Offer> wgmma_candidates(const Problem& problem, const DeviceInfo& device);

}  // namespace linfuse::cuda
