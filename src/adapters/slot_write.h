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
  SliceEntry* in_table = nullptr;
  SliceEntry entries[kMaxSlices];
  FactorCopy factors[2 * kMaxSlices];  ///< each slice's A and B, with no groups if it is skipped

  LINFUSE_SHARED void write_entry(int slice) const { in_table[slice] = entries[slice]; }

  /// After the entries. Tensor cores multiply other adapters' factors by zeros, so a NaN there
  /// would reach their tokens. One in the scale reaches only this slice of this adapter's.
  LINFUSE_SHARED void write_group(int factor, std::int64_t group) const {
    bool finite = true;
    factors[factor].write_group(group, dtype, &finite);
    if (!finite) in_table[factor / 2].scale = NAN;
  }
};

}  // namespace linfuse
