// The CUDA back end's entries in the kernel list.
#pragma once

#include "core/kernel.h"

namespace linfuse::cuda {

extern const Kernel kReference;

}  // namespace linfuse::cuda
