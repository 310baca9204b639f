// From a schedule to the launches of the wgmma kernel.
#pragma once

#include "cuda/sm90/schedule.h"

namespace linfuse::cuda::sm90 {

void run(const Problem& problem, const Schedule& schedule, void* scratch, Stream stream);

}  // namespace linfuse::cuda::sm90
