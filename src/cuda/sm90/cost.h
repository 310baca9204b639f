// A model of the wgmma kernel's time. It only has to rank schedules.
#pragma once

#include "cuda/sm90/schedule.h"

namespace linfuse::cuda::sm90 {

struct Estimate {
  Schedule schedule;
  double microseconds;  ///< infinite if the schedule is not feasible
};

Estimate estimate(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
                  ShrinkPlace place);

/// With the shrink in its best place.
Estimate estimate(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);

}  // namespace linfuse::cuda::sm90
