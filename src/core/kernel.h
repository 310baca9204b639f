// What a back end gives the planner.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "core/device.h"
#include "core/problem.h"

namespace linfuse {

template <class P>
struct KernelOf;

/// Where the segmented shrink runs.
enum class ShrinkPlace : std::uint8_t {
  kBefore,  ///< on the whole card, ahead of the GEMM or the expand
  kBeside,  ///< in the room that each block of the GEMM leaves
  kApart,   ///< on SMs that the GEMM does not use
};

/// All that a kernel has chosen for a problem. Fields that mean nothing to it stay empty.
struct Tiling {
  int tile_tokens = 0;
  int tile_rows = 0;
  int k_splits = 0;
  int workers = 0;          ///< CPU threads or CUDA blocks
  int stages = 0;           ///< of the ring in shared memory
  bool multicast = false;   ///< whether two blocks share each load of x
  bool transposed = false;  ///< whether the tensor cores have x as their left operand
  std::optional<ShrinkPlace> shrink;
  /// For a matmul that runs as a layer: the layer's kernel, whose choices the other fields are.
  const KernelOf<Problem>* layer = nullptr;

  bool operator==(const Tiling&) const = default;
};

/// A kernel's answer to a problem. It says nothing of other kernels: dispatch/policy.cpp compares.
struct Offer {
  /// Why it cannot run the problem.
  const char* refusal = nullptr;
  Tiling tiling;
  std::size_t scratch_bytes = 0;
  /// By its cost model, if it has one. Only kernels with the same model can be compared.
  double microseconds = 0;
  /// Of matmul on cuBLASLt: whether that reads the operands in place and writes the result itself.
  bool is_one_launch = false;
};

inline Offer refuse(const char* reason) { return {.refusal = reason}; }

/// Kernels never see an empty output, though K may be 0. Only a reference kernel gets a weight with
/// no rows, for the norm's sum. On the CPU, the ids are already checked.
template <class P>
struct KernelOf {
  std::string_view name;
  DeviceType device;
  /// A pure function of its arguments, whose answers the planner keeps. Of an address it may use
  /// only whether it is null, its alignment, and whether the residual is the output.
  Offer (*offer)(const P&, const DeviceInfo&);
  /// `scratch` is aligned to ScratchCarver::kAlignment and holds garbage.
  void (*run)(const P&, const DeviceInfo&, const Tiling&, void* scratch, Stream);
  /// If it rests on a library: whether that has no algorithm for some product of the call, which
  /// the reference kernel then computes. Unlike `offer`, it needs the real device.
  bool (*falls_back)(const P&, const DeviceInfo&, const Tiling&) = nullptr;
};

using Kernel = KernelOf<Problem>;

}  // namespace linfuse
