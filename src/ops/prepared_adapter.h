// Checking an adapter, and laying it out on the host as a pool's slot holds it.
#pragma once

#include <vector>

#include "adapters/pool_table.h"
#include "core/check.h"
#include "linfuse/adapter_pool.h"

namespace linfuse {

inline constexpr Check kCheckLoad{"AdapterPool.load"};

struct PreparedAdapter::State {
  State(const PoolOptions& pool, std::span<const std::optional<AdapterSlice>> slices,
        const Allocator& host_allocator, Stream stream);

  /// Refuses a pool of another layout, or of too low a max_rank.
  void check_fit(const PoolOptions& pool) const;
  /// The table's entries for a copy of `factors` at `address`.
  [[nodiscard]] std::vector<SliceEntry> entries_at(const void* address) const;

  std::int64_t k;
  std::vector<std::int64_t> widths;
  std::int64_t experts;
  DType dtype;
  DeviceType device;
  Buffer factors;  ///< null if every slice is skipped
  std::size_t bytes = 0;
  std::vector<SliceEntry> entries;  ///< each expert's slices, which point into `factors`
};

}  // namespace linfuse
