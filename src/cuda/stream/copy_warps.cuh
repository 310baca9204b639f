// The warps that fill the ring. Weights and x have their own, so that weights need not wait for x.
#pragma once

#include "cuda/common/box.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/formats/format.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/stream/groups.cuh"
#include "cuda/stream/work.cuh"

namespace linfuse::cuda::stream {

/// Has `copy(stage, index)` fill its part of successive stages.
template <class Copy>
__device__ __forceinline__ void fill(Ring& ring, StageRange stages, const Copy& copy) {
#pragma unroll 1
  for (int index = stages.begin; index < stages.end; ++index) {
    copy(ring.wait_until_empty(), index);
    ring.full().arrive_after_copies();
    ring.advance();
  }
}

inline constexpr int kItemRowBytes = kShrink.row_bytes();

/// One warp's share of having TMA fetch a tile: every other eight rows. An SM answers its threads'
/// loads in order, so cp.async would keep the launches beside this one waiting behind all of W.
template <Geometry kGeometry>
class TileLoader {
  static constexpr int kRows = TileSplit::kRowStep;
  static constexpr int kWarps = kWeightThreads / 32;
  static constexpr int kBoxes = kGeometry.rows() / kRows / kWarps;
  static constexpr int kPanels = kGeometry.row_bytes() / kPanelBytes;

 public:
  __device__ __forceinline__ TileLoader(const StreamParams& params, const TileRows& rows)
      : params_(params), first_(warp_index() % kWarps * kRows), policy_(cache_policy(true)) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      rows_[box] = rows.row(index_of(box));
      count_ += rows.exists(index_of(box)) ? 1 : 0;
    }
  }

  __device__ __forceinline__ void load(SharedAddress stage, int index, Barrier full) const {
    if (!elect_one()) return;
    const int panel_bytes = params_.shared.tile.weight_rows * kPanelBytes;
    expect(full, count_ * kRows * kGeometry.row_bytes());
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box >= count_) break;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        load_box(stage + panel * panel_bytes + index_of(box) * kPanelBytes, params_.weights,
                 rows_[box], (index * kPanels + panel) * kPanelBytes, full, policy_);
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int index_of(int box) const {
    return first_ + box * kWarps * kRows;
  }

  const StreamParams& params_;
  int first_;
  std::uint64_t policy_;
  int count_ = 0;
  int rows_[kBoxes];
};

/// `copy_codes(stage, index)` does W's own part.
template <WeightFormat F, Geometry kGeometry, class Copy>
__device__ __forceinline__ void copy_tile(const StreamParams& params, const BaseTile& tile,
                                          Ring& ring, const Copy& copy_codes) {
  const WindowCopier<kGeometry> scales(params.tables.scales, tile.rows);
  const WindowCopier<kGeometry> zeros(params.tables.zeros, tile.rows);
  if (!params.problem.weight.owned()) wait_for_predecessor();
  fill(ring, tile.stages, [&](SharedAddress stage, int index) {
    copy_codes(stage, index);
    if constexpr (kIsGrouped<F>) {
      const SharedAddress windows = stage + params.shared.tile.table_offset;
      const int first_place = index * kGeometry.k_warps * kWarpInputs<F, kGeometry>;
      scales.copy(windows, first_place);
      zeros.copy(windows + params.tables.scales.bytes * kGeometry.rows(), first_place);
    }
  });
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void copy_weights(const StreamParams& params, const Header& header,
                                             Ring ring) {
  const Problem& problem = params.problem;
  for_each_tile<kGeometry>(params, [&](const BaseTile& tile) {
    if (kHasTma && params.by_tma) {
      const TileLoader<kGeometry> loader(params, tile.rows);
      return copy_tile<F, kGeometry>(params, tile, ring, [&](SharedAddress stage, int index) {
        loader.load(stage, index, ring.full());
      });
    }
    const BoxCopier<kGeometry.rows(), kGeometry.row_bytes(), kWeightThreads> copier(
        threadIdx.x % kWeightThreads,
        [&](int index) {
          return tile.rows.exists(index) ? problem.weight.row(tile.rows.row(index)) : nullptr;
        },
        params.row_bytes);
    copy_tile<F, kGeometry>(params, tile, ring, [&](SharedAddress stage, int index) {
      copier.copy(stage, params.shared.tile.weight_rows, index);
    });
  });
  if (problem.has_adapters()) {
    const int a_bytes = 2 * static_cast<int>(a_stride(problem.k));
    for_each_item(params, header, [&](const ShrinkItem& item) {
      const SliceEntry& entry = item.segment.slices[item.slice];
      const std::byte* a = entry.a + std::int64_t{item.first_rank} * a_bytes;
      const int rows = min(entry.rank - item.first_rank, lora::kUnitRanks);
      fill(ring, item.stages, [&](SharedAddress stage, int index) {
        copy_box<kItemRowBytes, kWeightThreads>(
            stage, lora::kUnitRanks, rows, index, a_bytes,
            [&](int row) { return a + std::int64_t{row} * a_bytes; });
      });
    });
  }
  wait_for_copies();
}

template <WeightFormat F, Geometry kGeometry>
__device__ __forceinline__ void copy_inputs(const StreamParams& params, const Header& header,
                                            Ring ring) {
  const Problem& problem = params.problem;
  for_each_tile<kGeometry>(params, [&](const BaseTile& tile) {
    const StageLayout& layout = params.shared.tile;
    const auto* x = static_cast<const std::byte*>(problem.base.values.data);
    const std::int64_t stride = problem.base.values.stride * sizeof(typename F::Operand);
    wait_for_predecessor();
    fill(ring, tile.stages, [&](SharedAddress stage, int index) {
      copy_box<kGeometry.input_bytes(F::kSteps), kInputThreads>(
          stage + layout.input_offset, layout.input_rows, problem.tokens, index, params.input_bytes,
          [&](int token) { return x + token * stride; });
      if constexpr (kHasInputGroups<F>) {
        copy_input_scales<kGeometry>(problem, stage + layout.input_scale_offset, index);
      }
    });
  });
  if (problem.has_adapters()) {
    const int x_bytes = 2 * round_up(static_cast<int>(problem.k), 8);
    const std::int64_t stride = 2 * problem.x.stride;
    const std::byte* x = static_cast<const std::byte*>(problem.x.data) + window_start() * stride;
    for_each_item(params, header, [&](const ShrinkItem& item) {
      const StageLayout& layout = params.shared.item;
      const std::uint64_t tokens = *reinterpret_cast<const std::uint64_t*>(item.segment.tokens);
      const int count = item.segment.count;
      fill(ring, item.stages, [&](SharedAddress stage, int index) {
        copy_box<kItemRowBytes, kInputThreads>(
            stage + layout.input_offset, layout.input_rows, count, index, x_bytes,
            [&](int member) { return x + (tokens >> (8 * member) & 0xFF) * stride; });
      });
    });
  }
  wait_for_copies();
}

}  // namespace linfuse::cuda::stream
