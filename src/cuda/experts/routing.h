// `moe`'s pairs, sorted by expert on the device and cut into tiles.
#pragma once

#include "core/moe_problem.h"
#include "core/scratch.h"

namespace linfuse::cuda::experts {

/// Pairs of one expert, which are multiplied together.
struct alignas(16) TokenTile {
  int expert = 0;
  int first = 0;  ///< place
  int count = 0;
  int unused = 0;
};

/// What lies at a place. The places between experts have neither a pair nor a slot.
struct alignas(8) Member {
  int pair = -1;
  int slot = -1;  ///< of either pool's table, which a bad id's lies past
};

LINFUSE_SHARED int slot_of(std::int64_t id, int expert, int experts) {
  if (id < 0) return -1;
  return id < INT32_MAX / experts ? static_cast<int>(id) * experts + expert : INT32_MAX;
}

/// It has room for any choice of experts, so its last tiles and places may be empty.
struct Routing {
  int tile_tokens = 0;
  int step = 0;  ///< each tile starts at a multiple of so many places
  int tile_count = 0;
  int place_count = 0;
  TokenTile* tiles = nullptr;
  Member* members = nullptr;
  int* places = nullptr;  ///< by pair; -1 if it has none
};

/// Each place's slot, as a column of ids.
inline Rows slots_of(const Routing& routing) {
  return {routing.members != nullptr ? &routing.members->slot : nullptr, 2, DType::kInt32};
}

Routing carve_routing(const MoeProblem& problem, int tile_tokens, int step, ScratchCarver& carver);

/// A pair whose id names no expert gets no place.
void launch_route(const MoeProblem& problem, const Routing& routing, Stream stream);

}  // namespace linfuse::cuda::experts
