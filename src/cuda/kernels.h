// The CUDA back end's entries in the kernel list.
#pragma once

#include "core/kernel.h"

namespace linfuse::cuda {

extern const Kernel kDecodeDeep;
extern const Kernel kDecodeWide;
extern const Kernel kWgmma;
extern const Kernel kSegmentedLora;
extern const Kernel kLora;
extern const Kernel kCublasLt;
extern const Kernel kReference;

}  // namespace linfuse::cuda
