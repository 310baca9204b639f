// Running a kernel with a tiling that its planner need not choose.
#pragma once

#include <memory>
#include <string>

#include "core/kernel.h"
#include "core/scratch.h"
#include "support/placed_layer.h"

namespace linfuse::test {

/// What is wrong with the result of `run(scratch)`, or nothing.
template <class Run>
std::string faults_of(Backend& backend, std::size_t scratch_bytes, PlacedLayer& layer,
                      const Expected& expected, const Run& run) {
  std::size_t room = scratch_bytes + ScratchCarver::kAlignment;
  const GuardedScratch scratch(backend, room);
  void* memory = scratch.get().data;
  std::align(ScratchCarver::kAlignment, scratch_bytes, memory, room);
  layer.restore();
  run(memory);
  const std::string faults = layer.faults(layer.out().download(), expected);
  return scratch.guards_intact() ? faults : "  it wrote outside its scratch";
}

inline std::string faults_with(Backend& backend, const Kernel& kernel, const Tiling& tiling,
                               std::size_t scratch_bytes, PlacedLayer& layer,
                               const Expected& expected) {
  return faults_of(backend, scratch_bytes, layer, expected, [&](void* scratch) {
    kernel.run(layer.problem(), query_device(backend.device()), tiling, scratch, backend.stream());
  });
}

}  // namespace linfuse::test
