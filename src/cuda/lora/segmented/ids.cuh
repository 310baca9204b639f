// Adapter ids as the kernels of this folder see them.
#pragma once

#include "adapters/pool_table.h"
#include "cuda/common/load_id.cuh"
#include "cuda/lora/segmented/shrunk.h"

namespace linfuse::cuda::lora::segmented {

inline constexpr int kNoAdapter = -1;

/// Every id past the pool becomes the first of them.
__device__ __forceinline__ int id_of(const Problem& problem, std::int64_t token) {
  if (token >= problem.tokens) return kNoAdapter;
  const std::int64_t id = load_id(problem.adapters.ids, token);
  return id < 0 ? kNoAdapter : static_cast<int>(min(id, std::int64_t{problem.adapters.slots}));
}

/// A bad id is an adapter of rank 1 with no factors, which read as zeros, and a scale of NaN.
__device__ __forceinline__ SliceEntry entry_of(const AdapterData& adapters, int id, int slice) {
  SliceEntry entry;
  if (id < adapters.slots) entry = slot_entries(adapters, id)[slice];
  return entry.rank == kEmptySlot ? SliceEntry{.rank = 1, .scale = NAN} : entry;
}

/// The rows of W in a slice.
struct SliceRows {
  int begin;
  int end;

  __device__ __forceinline__ SliceRows(const AdapterData& adapters, int slice)
      : begin(slice_bounds(adapters)[slice]), end(slice_bounds(adapters)[slice + 1]) {}

  /// Where W's `row` lies in a plane of B.
  [[nodiscard]] __device__ __forceinline__ const std::byte* in_plane(const std::byte* b, int plane,
                                                                     int row) const {
    const BLayout layout = b_layout(DeviceType::kCuda, end - begin, 0);
    return b + 2 * (plane * layout.rank_stride + std::int64_t{row - begin} * kPlaneRanks);
  }
};

}  // namespace linfuse::cuda::lora::segmented
