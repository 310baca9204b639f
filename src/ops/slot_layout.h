// Where an adapter's slices lie among the bytes of a slot.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "adapters/pool_table.h"
#include "core/check.h"
#include "linfuse/adapter_pool.h"

namespace linfuse {

/// The slots of the table that one of the pool's takes.
inline int table_slots_per_slot(const PoolOptions& pool) {
  return static_cast<int>(std::max<std::int64_t>(pool.experts, 1));
}

struct SliceShape {
  int rank = 0;
  bool adjusted = false;
  /// How many of each factor: 1, or the pool's experts.
  std::int64_t a_count = 1;
  std::int64_t b_count = 1;
};

/// Every A, any adjustments, and then every B.
struct SlicePlace : SliceShape {
  /// The slice `index` of `pool`, after the first `start` bytes.
  SlicePlace(const PoolOptions& pool, std::size_t index, const SliceShape& shape,
             std::size_t start);

  [[nodiscard]] SliceEntry entry(const void* slot, float scale, std::int64_t expert = 0) const;

  std::size_t a = 0;
  std::size_t b = 0;
  /// From one expert's factor to the next; 0 if they share it.
  std::size_t a_step = 0;
  std::size_t b_step = 0;
  std::size_t end = 0;
};

/// Enough for any adapter of the pool that has no gain or bias.
std::size_t reserved_slot_bytes(const PoolOptions& pool);

std::string factor_name(char factor, std::size_t slice);

/// Checks all but the values of a slice's factors.
SliceShape check_slice(const Check& check, const AdapterSlice& slice, std::size_t index,
                       const PoolOptions& pool);
void check_slice_count(const Check& check, std::size_t slices, const PoolOptions& pool);

}  // namespace linfuse
