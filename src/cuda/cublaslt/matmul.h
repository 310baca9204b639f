#pragma once

#include "matmul/problem.h"

namespace linfuse::cuda {

/// Whether cuBLASLt reads the operands in place and writes the result itself.
bool is_one_cublaslt_launch(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace linfuse::cuda
