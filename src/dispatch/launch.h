// Running a chosen kernel, where a profiler and the log of plans can see it.
#pragma once

#include "dispatch/planner.h"

namespace linfuse {

/// `scratch` comes from `usable_scratch`. If LINFUSE_LOG_PLANS is set, it first prints a line.
template <class P>
void launch(const Check& check, const ChoiceOf<P>& choice, const P& problem,
            const DeviceInfo& device, void* scratch, Stream stream);

}  // namespace linfuse
