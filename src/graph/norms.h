// Moves each RMSNorm that only one layer's call reads into that call.
#pragma once

#include "graph/program_state.h"

namespace linfuse::graph {

/// It follows the merging of siblings, which share their norm.
void absorb_norms(Program::State& program);

}  // namespace linfuse::graph
