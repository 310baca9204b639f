// From a schedule to the launches of the wgmma kernel.
#pragma once

#include "cuda/prefill/schedule.h"

namespace linfuse::cuda::prefill {

/// A part of W as the copy engine reads it, in bytes.
Rows rows_of_part(const Problem& problem, int part);

void run(const Problem& problem, const Schedule& schedule, void* scratch, Stream stream);

}  // namespace linfuse::cuda::prefill
