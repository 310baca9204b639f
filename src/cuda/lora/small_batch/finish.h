// The finish kernel: the second launch of a decode call. It sums the base product's K splits, adds
// the adapters' expand, and applies the epilogue.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/problem.h"
#include "core/scratch.h"
#include "cuda/common/go_signal.h"
#include "cuda/lora/small_batch/routing.h"

namespace linfuse::cuda::lora::small_batch {

/// x · Wᵀ in fp32, as [split][token][row of W].
struct Products {
  float* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t split_stride = 0;
  int splits = 0;
  /// Whether scales and bias are still to be applied.
  bool raw = false;

  /// Rows are padded to whole cache lines, and so that a quad can be read from any of their values.
  static std::int64_t stride_for(std::int64_t n) { return round_up(n + 8, 32); }

  static Products carve(const Problem& problem, int splits, bool raw, ScratchCarver& carver) {
    const std::int64_t stride = stride_for(problem.n);
    const std::int64_t split_stride = problem.tokens * stride;
    return {carver.take<float>(splits * split_stride), stride, split_stride, splits, raw};
  }

  /// Whether the stream kernel ends the call by itself if it finds that no token has an adapter.
  [[nodiscard]] LINFUSE_SHARED bool only_for_adapters() const { return splits == 1 && !raw; }

  [[nodiscard]] LINFUSE_SHARED Rows split(int index) const {
    return {data + index * split_stride, stride, DType::kFloat32};
  }
};

struct FinishParams {
  Problem problem;
  Products products;  ///< absent in `add_lora`
  Shrunk shrunk;
  GoSignal go;
  int shared_bytes;
  /// Whether `out` and `residual` have the type of x, and rows aligned to four elements.
  bool whole_quads;
};

/// The least that a block needs, whichever adapters are loaded later.
int finish_min_shared_bytes(const Problem& problem);

/// With adapters, it must directly follow the stream kernel, which sends `go`. It takes more than
/// `shared_bytes` only if it must.
void launch_finish(const Problem& problem, const Products& products, const Shrunk& shrunk,
                   GoSignal go, const DeviceInfo& device, int shared_bytes, Stream stream);

}  // namespace linfuse::cuda::lora::small_batch
