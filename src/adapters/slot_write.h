// Filling some slices of a reserved slot on the pool's device, with no wait on the host.
#pragma once

#include <cmath>
#include <cstdint>

#include "adapters/factor_copy.h"

namespace linfuse {

struct SlotWrite {
  static constexpr int kMaxSlices = 8;

  Device device;
  DType dtype = DType::kFloat32;
  int slices = 0;
  int experts = 1;
  int pool_slices = 0;
  SliceEntry* in_table = nullptr;      ///< the first expert's
  SliceEntry entries[kMaxSlices];      ///< likewise
  FactorCopy factors[2 * kMaxSlices];  ///< each slice's A and B, with no groups if it is skipped

  LINFUSE_SHARED void write_entry(std::int64_t slice, std::int64_t expert) const {
    SliceEntry entry = entries[slice];
    entry.a += expert * factors[2 * slice].destination_step;
    entry.b += expert * factors[2 * slice + 1].destination_step;
    in_table[expert * pool_slices + slice] = entry;
  }

  /// After the entries. Tensor cores multiply other adapters' factors by zeros, so a NaN there
  /// would reach their tokens. One in the scale reaches only this slice of this adapter's.
  LINFUSE_SHARED void write_group(int factor, int expert, std::int64_t group) const {
    bool finite = true;
    factors[factor].write_group(group, dtype, &finite, expert);
    if (finite) return;
    const int end = factors[factor].count == 1 ? experts : expert + 1;
    for (; expert < end; ++expert) in_table[expert * pool_slices + factor / 2].scale = NAN;
  }
};

}  // namespace linfuse
