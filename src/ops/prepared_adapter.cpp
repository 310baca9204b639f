#include "ops/prepared_adapter.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/device.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckLoad;

/// Every factor starts on a GPU cache line.
constexpr std::size_t kFactorAlignment = 128;

std::string factor_name(char factor, std::size_t slice) { return concat(factor, '[', slice, ']'); }

/// Returns the slice's rank.
int check_slice(const AdapterSlice& slice, std::size_t index, const PoolOptions& options) {
  const std::string a = factor_name('a', index);
  const std::string b = factor_name('b', index);
  kCheck.axes(a, slice.a, 2);
  const std::int64_t rank = slice.a.sizes[0];
  kCheck.shape(a, slice.a, {rank, options.k});
  if (rank < 1 || rank > options.max_rank) {
    kCheck.fail(a, " has rank ", rank, ", expected 1 to the pool's max_rank of ", options.max_rank);
  }
  kCheck.shape(b, slice.b, {options.widths[index], rank});
  kCheck.floating(a, slice.a.dtype);
  kCheck.floating(b, slice.b.dtype);
  if (!std::isfinite(slice.scale)) {
    kCheck.fail("scale is ", slice.scale, ", expected a finite number");
  }
  return static_cast<int>(rank);
}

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

/// Scatters `factor` over zeros, in the pool's type.
template <class IndexOf>
void write_factor(const std::string& name, const TensorView& factor, DType dtype, std::byte* data,
                  Stream stream, const IndexOf& index_of) {
  const HostTensor source(factor, stream);
  if (factor.dtype == dtype && copy_if_finite(source.view(), data, index_of)) return;
  for (std::int64_t row = 0; row < factor.sizes[0]; ++row) {
    for (std::int64_t column = 0; column < factor.sizes[1]; ++column) {
      const std::int64_t index = index_of(row, column);
      const float value = source.at(row, column);
      store_float(data, dtype, index, value);
      // Checked after rounding, which can overflow.
      if (!std::isfinite(load_float(data, dtype, index))) {
        kCheck.fail(name, " is ", value, " at [", row, ", ", column,
                    "], expected a value that is finite in ", dtype);
      }
    }
  }
}

/// Where a slice lies among an adapter's bytes: A, any adjustments, and then B.
class SlicePlace {
 public:
  SlicePlace(const AdapterSlice& slice, std::size_t index, const PoolOptions& pool,
             std::size_t start)
      : slice_(slice),
        index_(index),
        dtype_(pool.dtype),
        rank_(check_slice(slice, index, pool)),
        a_stride_(a_stride(pool.k)),
        b_layout_(b_layout(pool.device.type, pool.widths[index], rank_)),
        a_(round_up(start, kFactorAlignment)) {
    const std::size_t adjustments = slice.gain || slice.bias ? pool.widths[index] : 0;
    b_ = round_up(a_ + rank_ * a_stride_ * size_of(dtype_) + adjustments * sizeof(Adjustment),
                  kFactorAlignment);
  }

  [[nodiscard]] std::size_t index() const { return index_; }
  [[nodiscard]] std::size_t end() const { return b_ + b_layout_.elements * size_of(dtype_); }

  SliceEntry write(std::byte* data, Stream stream) const {
    const std::vector<Adjustment> adjustments = read_adjustments(slice_, index_, stream);
    write_factor(factor_name('a', index_), slice_.a, dtype_, data + a_, stream,
                 [stride = a_stride_](std::int64_t r, std::int64_t k) { return r * stride + k; });
    std::ranges::copy_backward(std::as_bytes(std::span(adjustments)), data + b_);
    write_factor(factor_name('b', index_), slice_.b, dtype_, data + b_, stream,
                 [layout = b_layout_](std::int64_t row, std::int64_t r) {
                   return layout.index(row, static_cast<int>(r));
                 });
    return {.a = data + a_,
            .b = data + b_,
            .rank = static_cast<std::int16_t>(rank_),
            .adjusted = !adjustments.empty(),
            .scale = slice_.scale};
  }

 private:
  AdapterSlice slice_;
  std::size_t index_;
  DType dtype_;
  int rank_;
  std::int64_t a_stride_;
  BLayout b_layout_;
  std::size_t a_;
  std::size_t b_;
};

}  // namespace

PreparedAdapter::State::State(const PoolOptions& pool,
                              std::span<const std::optional<AdapterSlice>> slices,
                              const Allocator& host_allocator, Stream stream)
    : k(pool.k),
      widths(pool.widths),
      dtype(pool.dtype),
      device(pool.device.type),
      entries(widths.size(), {.rank = 0}) {
  if (slices.size() != widths.size()) {
    kCheck.fail("the adapter has ", slices.size(), " slices, expected ", widths.size());
  }
  std::vector<SlicePlace> places;
  for (std::size_t index = 0; index < slices.size(); ++index) {
    if (slices[index]) bytes = places.emplace_back(*slices[index], index, pool, bytes).end();
  }
  if (places.empty()) return;
  factors = host_allocator(bytes, Device{});
  std::memset(factors.get(), 0, bytes);
  for (const SlicePlace& place : places) {
    entries[place.index()] = place.write(static_cast<std::byte*>(factors.get()), stream);
  }
}

void PreparedAdapter::State::check_fit(const PoolOptions& pool) const {
  if (k != pool.k || widths != pool.widths || dtype != pool.dtype || device != pool.device.type) {
    kCheck.fail("the adapter was prepared for k ", k, " and widths ", list_text(widths), " in ",
                dtype, " on a ", device == DeviceType::kCpu ? "CPU" : "GPU", ", expected ", pool.k,
                " and ", list_text(pool.widths), " in ", pool.dtype, " on ", pool.device);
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
