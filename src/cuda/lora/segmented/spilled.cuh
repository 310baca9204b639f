// The values of scale · x · Aᵀ that fp16 can't hold: how the shrink tells of them, and their
// products.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/lora/segmented/ids.cuh"
#include "cuda/lora/spill.cuh"

namespace linfuse::cuda::lora::segmented {

/// A block of the shrink clears its own flag, and its share of those that have no block. A barrier
/// of the block must come between this and `raise_spill_flag`.
__device__ __forceinline__ void clear_spill_flags(const Shrunk& shrunk) {
  const unsigned flag = blockIdx.x + threadIdx.x * gridDim.x;
  if (flag < kSpillFlags) shrunk.spill_flags[blockIdx.y * kSpillFlags + flag] = 0;
}

__device__ __forceinline__ void raise_spill_flag(const Shrunk& shrunk) {
  shrunk.spill_flags[blockIdx.y * kSpillFlags + blockIdx.x] = 1;
}

/// Once the shrink has ended, some lane gets other than 0 if a token of `window` has spilled.
__device__ __forceinline__ std::uint32_t load_spill_flags(const Shrunk& shrunk, int window) {
  static_assert(kSpillFlags == 32 * sizeof(uint2));
  const uint2 flags =
      reinterpret_cast<const uint2*>(shrunk.spill_flags + window * kSpillFlags)[lane_index()];
  return flags.x | flags.y;
}

/// What a token's fp16 x · Aᵀ, or only its spilled values, add to W's `row` under the id of a slot.
template <bool kOnlySpilled>
__device__ __forceinline__ float scalar_product(const AdapterData& adapters, const Shrunk& shrunk,
                                                int id, int token, int row) {
  const int slice = slice_of_row(adapters, row);
  const SliceEntry& entry = slot_entries(adapters, id)[slice];
  float sum = 0.0F;
#pragma unroll 1
  for (int r = 0; r < entry.rank; ++r) {
    const std::uint16_t* rounded = shrunk.at(token, slice, r);
    const bool spilled = *rounded == kSpilled;
    if (kOnlySpilled && !spilled) continue;
    const float value =
        spilled ? shrunk.spilled[rounded - shrunk.data] : unpack_pair<Half>(*rounded).x;
    const std::byte* b = SliceRows(adapters, slice).in_plane(entry.b, r / kPlaneRanks, row);
    sum += value * __half2float(reinterpret_cast<const Half*>(b)[r % kPlaneRanks]);
  }
  return sum;
}

}  // namespace linfuse::cuda::lora::segmented
