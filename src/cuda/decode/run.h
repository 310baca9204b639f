// A decode call on the host: its scratch, and its one or two launches.
#pragma once

#include "core/kernel.h"
#include "core/scratch.h"
#include "cuda/decode/sizes.h"
#include "cuda/lora/finish.h"

namespace linfuse::cuda::decode {

/// Why the stream and finish kernels cannot serve this problem's types and pool, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

/// The scratch of the shrink.
class LoraScratch {
 public:
  LoraScratch(const Problem& problem, const DeviceInfo& device, ScratchCarver& carver);

  /// Returns `problem` with an x that 16-byte copies can read, copying it if need be.
  [[nodiscard]] Problem with_aligned_input(const Problem& problem, Stream stream) const;
  [[nodiscard]] const lora::Shrunk& shrunk() const { return shrunk_; }

 private:
  Rows aligned_x_;
  lora::Shrunk shrunk_{};
};

/// Adds the adapters to `products`, or to `out` if there are none, and applies the epilogue.
void shrink_and_finish(const Problem& problem, const DeviceInfo& device, const LoraScratch& scratch,
                       const lora::Products& products, Stream stream);

std::size_t scratch_bytes(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);

void run(const Problem& problem, const DeviceInfo& device, Geometry geometry, const Tiling& tiling,
         void* scratch, Stream stream);

}  // namespace linfuse::cuda::decode
