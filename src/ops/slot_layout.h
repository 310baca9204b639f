// Where an adapter's slices lie among the bytes of a slot.
#pragma once

#include <cstddef>
#include <string>

#include "adapters/pool_table.h"
#include "core/check.h"
#include "linfuse/adapter_pool.h"

namespace linfuse {

/// A, any adjustments, and then B.
struct SlicePlace {
  /// The slice `index` of `pool`, after the first `start` bytes.
  SlicePlace(const PoolOptions& pool, std::size_t index, int rank, bool adjusted,
             std::size_t start);

  [[nodiscard]] SliceEntry entry(const void* slot, float scale) const;

  int rank;
  bool adjusted;
  std::size_t a;
  std::size_t b;
  std::size_t end;
};

/// Enough for any adapter of the pool that has no gain or bias.
std::size_t reserved_slot_bytes(const PoolOptions& pool);

std::string factor_name(char factor, std::size_t slice);

/// Checks all but the values of a slice's factors, and returns its rank.
int check_slice(const Check& check, const AdapterSlice& slice, std::size_t index,
                const PoolOptions& pool);
void check_slice_count(const Check& check, std::size_t slices, const PoolOptions& pool);

}  // namespace linfuse
