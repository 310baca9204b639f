// The entries of matmul's kernel list.
#pragma once

#include "matmul/problem.h"

namespace linfuse {

namespace cpu {
extern const MatmulKernel kMatmulAsLayer;
extern const MatmulKernel kMatmulStaged;
extern const MatmulKernel kMatmulReference;
}  // namespace cpu

namespace cuda {
extern const MatmulKernel kMatmulAsLayer;
extern const MatmulKernel kMatmulAsScaledLayer;
extern const MatmulKernel kMatmulCublasLt;
extern const MatmulKernel kMatmulReference;
}  // namespace cuda

}  // namespace linfuse
