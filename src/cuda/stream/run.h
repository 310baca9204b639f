// A decode call on the host: its scratch, and its one or two launches.
#pragma once

#include "core/kernel.h"
#include "core/scratch.h"
#include "cuda/common/prologue.h"
#include "cuda/lora/small_batch/finish.h"
#include "cuda/stream/sizes.h"

namespace linfuse::cuda::stream {

/// Why the stream and finish kernels cannot serve this problem's types and pool, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

/// The scratch of the prologue and the shrink.
class LoraScratch {
 public:
  LoraScratch(const Problem& problem, const DeviceInfo& device, ScratchCarver& carver,
              bool with_base = false);

  [[nodiscard]] const Prologue& prologue() const { return prologue_; }
  [[nodiscard]] const small_batch::Shrunk& shrunk() const { return shrunk_; }

 private:
  Prologue prologue_;
  small_batch::Shrunk shrunk_{};
};

/// Adds the adapters to `products`, or to `out` if there are none, and applies the epilogue.
void shrink_and_finish(const Problem& problem, const DeviceInfo& device, const LoraScratch& scratch,
                       const small_batch::Products& products, Stream stream);

std::size_t scratch_bytes(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);

void run(const Problem& problem, const DeviceInfo& device, Geometry geometry, const Tiling& tiling,
         void* scratch, Stream stream);

}  // namespace linfuse::cuda::stream
