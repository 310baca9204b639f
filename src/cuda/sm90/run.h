#pragma once

#include "cuda/sm90/schedule.h"

namespace linfuse::cuda::sm90 {

/// Why the kernel cannot take the problem, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

/// Whether every box of a tile lies in one part of W.
bool fits_parts(const Problem& problem, int tile_rows);

/// Launches the shrink and the GEMM, for experts' sorted pairs that have had their prologue.
void launch_experts(const Problem& problem, const Schedule& schedule,
                    const segmented::Shrunk& shrunk, const experts::TokenTile* expert_tiles,
                    Stream stream);

void run(const Problem& problem, const Schedule& schedule, void* scratch, Stream stream);

}  // namespace linfuse::cuda::sm90
