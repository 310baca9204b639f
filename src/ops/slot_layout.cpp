#include "ops/slot_layout.h"

#include <cmath>

namespace linfuse {
namespace {

/// Every factor starts on a GPU cache line.
constexpr std::size_t kFactorAlignment = 128;

}  // namespace

SlicePlace::SlicePlace(const PoolOptions& pool, std::size_t index, int rank, bool adjusted,
                       std::size_t start)
    : rank(rank), adjusted(adjusted), a(round_up(start, kFactorAlignment)) {
  const std::int64_t width = pool.widths[index];
  const std::size_t adjustments = adjusted ? width * sizeof(Adjustment) : 0;
  b = round_up(a + rank * a_stride(pool.k) * size_of(pool.dtype) + adjustments, kFactorAlignment);
  end = b + b_layout(pool.device.type, width, rank).elements * size_of(pool.dtype);
}

SliceEntry SlicePlace::entry(const void* slot, float scale) const {
  return {.a = static_cast<const std::byte*>(slot) + a,
          .b = static_cast<const std::byte*>(slot) + b,
          .rank = static_cast<std::int16_t>(rank),
          .adjusted = adjusted,
          .scale = scale};
}

std::size_t reserved_slot_bytes(const PoolOptions& pool) {
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < pool.widths.size(); ++index) {
    bytes = SlicePlace(pool, index, static_cast<int>(pool.max_rank), false, bytes).end;
  }
  return round_up(bytes, kFactorAlignment);
}

std::string factor_name(char factor, std::size_t slice) { return concat(factor, '[', slice, ']'); }

int check_slice(const Check& check, const AdapterSlice& slice, std::size_t index,
                const PoolOptions& pool) {
  const std::string a = factor_name('a', index);
  const std::string b = factor_name('b', index);
  check.axes(a, slice.a, 2);
  const std::int64_t rank = slice.a.sizes[0];
  check.shape(a, slice.a, {rank, pool.k});
  if (rank < 1 || rank > pool.max_rank) {
    check.fail(a, " has rank ", rank, ", expected 1 to the pool's max_rank of ", pool.max_rank);
  }
  check.shape(b, slice.b, {pool.widths[index], rank});
  check.floating(a, slice.a.dtype);
  check.floating(b, slice.b.dtype);
  if (!std::isfinite(slice.scale)) {
    check.fail("scale is ", slice.scale, ", expected a finite number");
  }
  return static_cast<int>(rank);
}

void check_slice_count(const Check& check, std::size_t slices, const PoolOptions& pool) {
  if (slices != pool.widths.size()) {
    check.fail("the adapter has ", slices, " slices, expected ", pool.widths.size());
  }
}

}  // namespace linfuse
