#include "core/backend.h"
#include "cpu/targets.h"

// After the choice of targets.
#include <hwy/targets.h>

namespace linfuse::cpu {

const char* vector_target() {
  const std::int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);  // better targets have lower bits
}

}  // namespace linfuse::cpu
