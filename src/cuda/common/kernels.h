// The CUDA back end's entries in the kernel list.
#pragma once

#include "core/kernel.h"
#include "core/matmul_problem.h"
#include "core/moe_problem.h"

namespace linfuse::cuda {

extern const Kernel kDecodeDeep;
extern const Kernel kDecodeWide;
extern const Kernel kWgmma;
extern const Kernel kSegmentedLora;
extern const Kernel kLora;
extern const Kernel kMma;
extern const Kernel kCublasLt;
extern const Kernel kReference;

extern const MatmulKernel kMatmulCublasLt;

extern const MoeKernel kMoeMma;
extern const MoeKernel kMoeWgmma;
extern const MoeKernel kMoeReference;

}  // namespace linfuse::cuda
