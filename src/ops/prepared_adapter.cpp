#include "ops/prepared_adapter.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/device.h"
#include "core/strided.h"
#include "ops/slot_layout.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckLoad;

/// Empty if the slice has neither a gain nor a bias.
std::vector<Adjustment> read_adjustments(const AdapterSlice& slice, std::size_t index,
                                         Stream stream) {
  const std::int64_t width = slice.b.sizes[0];
  std::vector<Adjustment> adjustments(slice.gain || slice.bias ? width : 0);
  const auto read = [&](const std::string& name, const TensorView& values,
                        float Adjustment::*field) {
    kCheck.shape(name, values, {width});
    kCheck.floating(name, values.dtype);
    const HostTensor source(values, stream);
    for (std::int64_t row = 0; row < width; ++row) {
      const float value = adjustments[row].*field = source.at(row, 0);
      if (!std::isfinite(value)) {
        kCheck.fail(name, " is ", value, " at [", row, "], expected a finite value");
      }
    }
  };
  if (slice.gain) read(concat("gain[", index, ']'), *slice.gain, &Adjustment::gain);
  if (slice.bias) read(concat("bias[", index, ']'), *slice.bias, &Adjustment::bias);
  return adjustments;
}

/// Scatters `source` unconverted, and returns whether all of it is finite. In every layout, an
/// index is a term for the row plus a term for the column.
template <class Bits, class IndexOf>
bool copy_bits(const TensorView& source, Bits exponent_mask, std::byte* destination,
               const IndexOf& index_of) {
  const std::int64_t columns = source.sizes[1];
  const std::int64_t source_stride = source.strides[1];
  std::vector<std::int64_t> places(columns);
  for (std::int64_t column = 0; column < columns; ++column) places[column] = index_of(0, column);
  Bits largest_exponent = 0;
  for (std::int64_t row = 0; row < source.sizes[0]; ++row) {
    const Bits* from = static_cast<const Bits*>(source.data) + row * source.strides[0];
    Bits* to = reinterpret_cast<Bits*>(destination) + index_of(row, 0);
    for (std::int64_t column = 0; column < columns; ++column) {
      const Bits bits = from[column * source_stride];
      to[places[column]] = bits;
      largest_exponent = std::max<Bits>(largest_exponent, bits & exponent_mask);
    }
  }
  return largest_exponent != exponent_mask;
}

template <class IndexOf>
bool copy_if_finite(const TensorView& source, std::byte* destination, const IndexOf& index_of) {
  if (source.dtype == DType::kFloat32) {
    return copy_bits<std::uint32_t>(source, 0x7F800000, destination, index_of);
  }
  const std::uint16_t mask = source.dtype == DType::kFloat16 ? 0x7C00 : 0x7F80;
  return copy_bits(source, mask, destination, index_of);
}

/// Scatters `factor`, which is on the host, over zeros, in the pool's type.
template <class IndexOf>
void write_factor(const std::string& name, const TensorView& factor, DType dtype, std::byte* data,
                  const IndexOf& index_of) {
  const Matrix source(factor, 0);
  if (factor.dtype == dtype && copy_if_finite(factor, data, index_of)) return;
  for (std::int64_t row = 0; row < factor.sizes[0]; ++row) {
    for (std::int64_t column = 0; column < factor.sizes[1]; ++column) {
      const std::int64_t index = index_of(row, column);
      const float value = source.real(row, column);
      store_float(data, dtype, index, value);
      // Checked after rounding, which can overflow.
      if (!std::isfinite(load_float(data, dtype, index))) {
        kCheck.fail(name, " is ", value, " at [", row, ", ", column,
                    "], expected a value that is finite in ", dtype);
      }
    }
  }
}

/// The same for each expert's matrix, `step` bytes apart.
template <class IndexOf>
void write_factors(const std::string& name, const TensorView& factors, DType dtype, std::byte* data,
                   std::size_t step, Stream stream, const IndexOf& index_of) {
  const HostTensor source(factors, stream);
  for (std::int64_t expert = 0; expert < batch_count(factors); ++expert) {
    write_factor(factors.axes == 2 ? name : concat(name, '[', expert, ']'),
                 matrix_of(source.view(), expert), dtype, data + expert * step, index_of);
  }
}

void write_slice(const AdapterSlice& slice, std::size_t index, const SlicePlace& place,
                 const PoolOptions& pool, std::byte* data, Stream stream) {
  const std::vector<Adjustment> adjustments = read_adjustments(slice, index, stream);
  const std::int64_t stride = a_stride(pool.k);
  write_factors(factor_name('a', index), slice.a, pool.dtype, data + place.a, place.a_step, stream,
                [stride](std::int64_t r, std::int64_t k) { return r * stride + k; });
  std::ranges::copy_backward(std::as_bytes(std::span(adjustments)), data + place.b);
  const BLayout layout = b_layout(pool.device.type, pool.widths[index], place.rank);
  write_factors(factor_name('b', index), slice.b, pool.dtype, data + place.b, place.b_step, stream,
                [layout](std::int64_t row, std::int64_t r) {
                  return layout.index(row, static_cast<int>(r));
                });
}

}  // namespace

PreparedAdapter::State::State(const PoolOptions& pool,
                              std::span<const std::optional<AdapterSlice>> slices,
                              const Allocator& host_allocator, Stream stream)
    : k(pool.k),
      widths(pool.widths),
      experts(pool.experts),
      dtype(pool.dtype),
      device(pool.device.type),
      entries(widths.size() * table_slots_per_slot(pool), {.rank = 0}) {
  check_slice_count(kCheck, slices.size(), pool);
  struct Placed {
    std::size_t index;
    const AdapterSlice& slice;
    SlicePlace place;
  };
  std::vector<Placed> placed;
  for (std::size_t index = 0; index < slices.size(); ++index) {
    const std::optional<AdapterSlice>& slice = slices[index];
    if (!slice) continue;
    placed.push_back(
        {index, *slice, {pool, index, check_slice(kCheck, *slice, index, pool), bytes}});
    bytes = placed.back().place.end;
  }
  if (placed.empty()) return;
  factors = host_allocator(bytes, Device{});
  std::memset(factors.get(), 0, bytes);
  for (const auto& [index, slice, place] : placed) {
    write_slice(slice, index, place, pool, static_cast<std::byte*>(factors.get()), stream);
    for (int expert = 0; expert < table_slots_per_slot(pool); ++expert) {
      entries[expert * widths.size() + index] = place.entry(factors.get(), slice.scale, expert);
    }
  }
}

void PreparedAdapter::State::check_fit(const PoolOptions& pool) const {
  if (k != pool.k || widths != pool.widths || dtype != pool.dtype || device != pool.device.type) {
    kCheck.fail("the adapter was prepared for k ", k, " and widths ", list_text(widths), " in ",
                dtype, " on a ", device == DeviceType::kCpu ? "CPU" : "GPU", ", expected ", pool.k,
                " and ", list_text(pool.widths), " in ", pool.dtype, " on ", pool.device);
  }
  if (experts != pool.experts) {
    kCheck.fail("the adapter was prepared for ", experts, " experts, expected ", pool.experts);
  }
  for (const SliceEntry& entry : entries) {
    kCheck.range("the prepared adapter's rank", entry.rank, 0, pool.max_rank);
  }
}

std::vector<SliceEntry> PreparedAdapter::State::entries_at(const void* address) const {
  const auto* from = static_cast<const std::byte*>(factors.get());
  const auto* to = static_cast<const std::byte*>(address);
  std::vector<SliceEntry> moved = entries;
  for (SliceEntry& entry : moved) {
    if (entry.rank == 0) continue;
    entry.a = to + (entry.a - from);
    entry.b = to + (entry.b - from);
  }
  return moved;
}

}  // namespace linfuse
