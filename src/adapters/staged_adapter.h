// A pool of one slot that lives in a call's scratch, filled from the caller's factors.
#pragma once

#include <cstdint>

#include "adapters/factor_copy.h"

namespace linfuse {

struct StagedAdapter {
  static constexpr int kMaxSlices = WeightView::kMaxParts;

  Device device;
  DType dtype = DType::kFloat32;
  int slices = 0;
  int factor_count = 0;
  void* table = nullptr;
  std::int32_t* id = nullptr;  ///< the 0 that every token reads
  std::int64_t bounds[kMaxSlices + 1] = {};
  SliceEntry entries[kMaxSlices];
  FactorCopy factors[2 * kMaxSlices];

  LINFUSE_SHARED void write_routing() const {
    auto* const written = static_cast<std::int64_t*>(table);
    for (int slice = 0; slice <= slices; ++slice) written[slice] = bounds[slice];
    auto* const slot = const_cast<SliceEntry*>(slot_entries({.table = table, .slices = slices}, 0));
    for (int slice = 0; slice < slices; ++slice) slot[slice] = entries[slice];
    *id = 0;
  }
};

}  // namespace linfuse
