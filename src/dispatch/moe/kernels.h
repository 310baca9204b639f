// The entries of moe's kernel list that are built on the layer's kernels.
#pragma once

#include "core/moe_problem.h"

namespace linfuse::cpu {

extern const MoeKernel kMoeByExpert;
extern const MoeKernel kMoeReference;

}  // namespace linfuse::cpu
