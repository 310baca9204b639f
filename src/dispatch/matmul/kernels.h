// The entries of matmul's kernel list that are built on other kernels.
#pragma once

#include "core/matmul_problem.h"

namespace linfuse {

namespace cpu {
extern const MatmulKernel kMatmulAsLayer;
extern const MatmulKernel kMatmulStaged;
extern const MatmulKernel kMatmulReference;
}  // namespace cpu

namespace cuda {
extern const MatmulKernel kMatmulAsLayer;
extern const MatmulKernel kMatmulAsScaledLayer;
extern const MatmulKernel kMatmulReference;
}  // namespace cuda

}  // namespace linfuse
