// The warps that fill the ring. Weights and x have their own, so that weights need not wait for x.
#pragma once

#include "cuda/box.cuh"
#include "cuda/decode/work.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ring.cuh"

namespace linfuse::cuda::decode {

/// Streams `stages` of some rows into the box at `box_offset` of successive ring stages. Rows
/// that linfuse does not own wait for the previous kernel.
template <int kRows, int kRowBytes, int kCopyThreads, class RowStart>
__device__ __forceinline__ void stream_rows(Ring& ring, int box_offset, StageRange stages,
                                            int row_bytes, bool owned, const RowStart& row_start) {
  const BoxCopier<kRows, kRowBytes, kCopyThreads> copier(threadIdx.x % kCopyThreads, row_start,
                                                         row_bytes);
  if (!owned) wait_for_predecessor();
  for (int index = stages.begin; index < stages.end; ++index) {
    copier.copy(ring.wait_until_empty() + box_offset, index);
    ring.full().arrive_after_copies();
    ring.advance();
  }
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void copy_weights(const StreamParams& params, const Header& header,
                                             Ring ring) {
  const Problem& problem = params.problem;
  for_each_tile<kGeometry>(params, [&](const BaseTile& tile) {
    stream_rows<kGeometry.rows(), kGeometry.row_bytes(), kWeightThreads>(
        ring, 0, tile.stages, params.row_bytes, F::kPrivate, [&](int index) {
          return tile.rows.exists(index) ? problem.weight.row(tile.rows.row(index)) : nullptr;
        });
  });
  if (problem.has_adapters()) {
    Barrier(header.routed).wait(0);
    const int a_bytes = 2 * static_cast<int>(a_stride(problem.k));
    for_each_item(params, header.routing, [&](const ShrinkItem& item) {
      const SliceEntry entry = item.group.slices[item.slice];
      stream_rows<lora::kUnitRanks, Geometry{kShrink}.row_bytes(), kWeightThreads>(
          ring, 0, item.stages, a_bytes, true, [&](int index) {
            const std::int64_t r = item.first_rank + index;
            return r < entry.rank ? entry.a + r * a_bytes : nullptr;
          });
    });
  }
  wait_for_copies();
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void copy_inputs(const StreamParams& params, const Header& header,
                                            Ring ring) {
  const Problem& problem = params.problem;
  const int x_bytes = 2 * round_up(static_cast<int>(problem.k), 8);
  const auto x_row = [&](std::int64_t token) {
    return static_cast<const std::byte*>(problem.x.data) + 2 * token * problem.x.stride;
  };
  for_each_tile<kGeometry>(params, [&](const BaseTile& tile) {
    stream_rows<kGeometry.tokens(), 2 * kGeometry.inputs(F::kSteps), kInputThreads>(
        ring, kGeometry.weight_bytes(), tile.stages, x_bytes, false,
        [&](int token) { return token < problem.tokens ? x_row(token) : nullptr; });
  });
  if (problem.has_adapters()) {
    Barrier(header.routed).wait(0);
    for_each_item(params, header.routing, [&](const ShrinkItem& item) {
      constexpr Geometry kItem = kShrink;
      stream_rows<kItem.tokens(), kItem.row_bytes(), kInputThreads>(
          ring, kItem.weight_bytes(), item.stages, x_bytes, false, [&](int index) {
            return index < item.group.count ? x_row(window_start() + item.group.tokens[index])
                                            : nullptr;
          });
    });
  }
  wait_for_copies();
}

}  // namespace linfuse::cuda::decode
