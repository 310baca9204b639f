#include "ops/slot_layout.h"

#include <cmath>

#include "core/strided.h"

namespace linfuse {
namespace {

/// Every factor starts on a GPU cache line.
constexpr std::size_t kFactorAlignment = 128;

}  // namespace

SlicePlace::SlicePlace(const PoolOptions& pool, std::size_t index, const SliceShape& shape,
                       std::size_t start)
    : SliceShape(shape), a(round_up(start, kFactorAlignment)) {
  const std::int64_t width = pool.widths[index];
  const std::size_t a_bytes = rank * a_stride(pool.k) * size_of(pool.dtype);
  const std::size_t b_bytes =
      b_layout(pool.device.type, width, rank).elements * size_of(pool.dtype);
  const std::size_t adjustments = adjusted ? width * sizeof(Adjustment) : 0;
  if (a_count > 1) a_step = round_up(a_bytes, kFactorAlignment);
  if (b_count > 1) b_step = round_up(b_bytes, kFactorAlignment);
  b = round_up(a + (a_count - 1) * a_step + a_bytes + adjustments, kFactorAlignment);
  end = b + (b_count - 1) * b_step + b_bytes;
}

SliceEntry SlicePlace::entry(const void* slot, float scale, std::int64_t expert) const {
  return {.a = static_cast<const std::byte*>(slot) + a + expert * a_step,
          .b = static_cast<const std::byte*>(slot) + b + expert * b_step,
          .rank = static_cast<std::int16_t>(rank),
          .adjusted = adjusted,
          .scale = scale};
}

std::size_t reserved_slot_bytes(const PoolOptions& pool) {
  const int count = table_slots_per_slot(pool);
  const SliceShape largest{static_cast<int>(pool.max_rank), false, count, count};
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < pool.widths.size(); ++index) {
    bytes = SlicePlace(pool, index, largest, bytes).end;
  }
  return round_up(bytes, kFactorAlignment);
}

std::string factor_name(char factor, std::size_t slice) { return concat(factor, '[', slice, ']'); }

SliceShape check_slice(const Check& check, const AdapterSlice& slice, std::size_t index,
                       const PoolOptions& pool) {
  const std::string a = factor_name('a', index);
  const std::string b = factor_name('b', index);
  const bool has_experts = pool.experts > 0;
  const auto check_factor = [&](const std::string& name, const TensorView& factor,
                                std::int64_t rows, std::int64_t columns) {
    if (!has_experts) return check.shape(name, factor, {rows, columns});
    const bool shared = factor.axes == 3 && factor.sizes[0] == 1;
    check.shape(name, factor, {shared ? 1 : pool.experts, rows, columns});
  };
  check.axes(a, slice.a, has_experts ? 3 : 2);
  const std::int64_t rank = row_count(slice.a);
  check_factor(a, slice.a, rank, pool.k);
  if (rank < 1 || rank > pool.max_rank) {
    check.fail(a, " has rank ", rank, ", expected 1 to the pool's max_rank of ", pool.max_rank);
  }
  check_factor(b, slice.b, pool.widths[index], rank);
  const bool adjusted = slice.gain || slice.bias;
  if (adjusted && has_experts) check.fail("got a gain or a bias, expected none for experts");
  check.floating(a, slice.a.dtype);
  check.floating(b, slice.b.dtype);
  if (!std::isfinite(slice.scale)) {
    check.fail("scale is ", slice.scale, ", expected a finite number");
  }
  return {static_cast<int>(rank), adjusted, batch_count(slice.a), batch_count(slice.b)};
}

void check_slice_count(const Check& check, std::size_t slices, const PoolOptions& pool) {
  if (slices != pool.widths.size()) {
    check.fail("the adapter has ", slices, " slices, expected ", pool.widths.size());
  }
}

}  // namespace linfuse
