// A pool of one slot that lives in a call's scratch, filled from the caller's factors.
#pragma once

#include <cstdint>

#include "core/strided.h"
#include "lora/pool_table.h"

namespace linfuse {

struct StagedAdapter {
  /// One factor, in groups of kFactorPadding neighbours of the pool's layout.
  struct Factor {
    Matrix source;  ///< [rank, length]
    void* destination = nullptr;
    int rank = 0;
    std::int64_t length = 0;
    BLayout layout{};  ///< A's is the same as B's on the CPU
    std::int64_t end_group = 0;

    LINFUSE_SHARED void write_group(std::int64_t group, DType dtype) const {
      const std::int64_t index = group * kFactorPadding;
      const std::int64_t first_rank = index / layout.rank_stride * layout.plane_ranks;
      const bool along_ranks = layout.plane_ranks > 1;
      const std::int64_t first = index % layout.rank_stride / (along_ranks ? kFactorPadding : 1);
      float values[kFactorPadding];
      for (int i = 0; i < kFactorPadding; ++i) {
        const std::int64_t r = first_rank + (along_ranks ? i : 0);
        const std::int64_t place = first + (along_ranks ? 0 : i);
        values[i] = r < rank && place < length ? source.real(r, place) : 0.0F;
      }
      for (int i = 0; i < kFactorPadding; ++i)
        store_float(destination, dtype, index + i, values[i]);
    }
  };

  static constexpr int kMaxSlices = WeightView::kMaxParts;

  Device device;
  DType dtype = DType::kFloat32;
  int slices = 0;
  std::int64_t groups = 0;
  void* table = nullptr;
  std::int32_t* id = nullptr;  ///< the 0 that every token reads
  std::int64_t bounds[kMaxSlices + 1] = {};
  SliceEntry entries[kMaxSlices];
  Factor factors[2 * kMaxSlices];

  LINFUSE_SHARED void write_group(std::int64_t group) const {
    int index = 0;
    while (group >= factors[index].end_group) ++index;
    factors[index].write_group(group - (index > 0 ? factors[index - 1].end_group : 0), dtype);
  }

  LINFUSE_SHARED void write_table() const {
    auto* const written = static_cast<std::int64_t*>(table);
    for (int slice = 0; slice <= slices; ++slice) written[slice] = bounds[slice];
    auto* const slot = const_cast<SliceEntry*>(slot_entries({.table = table, .slices = slices}, 0));
    for (int slice = 0; slice < slices; ++slice) slot[slice] = entries[slice];
  }
};

void stage_on_cuda(const StagedAdapter& adapter, Stream stream);

}  // namespace linfuse
