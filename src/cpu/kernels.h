// The CPU back end's entries in the kernel list.
#pragma once

#include "core/kernel.h"

namespace linfuse::cpu {

extern const Kernel kW8A8;
extern const Kernel kDecode;
extern const Kernel kPrefill;
extern const Kernel kReference;

}  // namespace linfuse::cpu
