// What a back end gives the planner.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/device.h"
#include "core/problem.h"

namespace linfuse {

/// How a kernel divides a problem. Fields that mean nothing to it stay 0.
struct Tiling {
  int tile_tokens = 0;
  int tile_rows = 0;
  int k_splits = 0;
  int workers = 0;  ///< CPU threads or CUDA blocks
  int variant = 0;  ///< any further choice, in the kernel's own numbering

  bool operator==(const Tiling&) const = default;
};

/// A kernel's answer to a problem.
struct Offer {
  /// Why it cannot run the problem.
  const char* refusal = nullptr;
  /// Why it would rather leave the problem to a later kernel. Forcing it by name overrides this.
  const char* deferral = nullptr;
  Tiling tiling;
  std::size_t scratch_bytes = 0;
};

inline Offer refuse(const char* reason) { return {.refusal = reason}; }

/// Kernels never see an empty output, though K may be 0. On the CPU, the ids are already checked.
template <class P>
struct KernelOf {
  std::string_view name;
  DeviceType device;
  /// A pure function of its arguments, whose answers the planner keeps. Of an address it may use
  /// only whether it is null, its alignment, and whether the residual is the output.
  Offer (*offer)(const P&, const DeviceInfo&);
  /// `scratch` is aligned to ScratchCarver::kAlignment and holds garbage.
  void (*run)(const P&, const DeviceInfo&, const Tiling&, void* scratch, Stream);
};

using Kernel = KernelOf<Problem>;

}  // namespace linfuse
