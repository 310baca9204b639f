#include "linfuse/adapter_pool.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <utility>

#include "core/check.h"
#include "core/device.h"
#include "core/profiler_range.h"
#include "lora/pool_table.h"

namespace linfuse {
namespace {

constexpr Check kCheckCreate{"AdapterPool"};
constexpr Check kCheckLoad{"AdapterPool.load"};
constexpr Check kCheckUnload{"AdapterPool.unload"};

// Far beyond any real layer; they keep an absurd argument from becoming a huge allocation.
constexpr std::int64_t kMaxSlots = 1 << 16;
constexpr std::int64_t kMaxWidth = INT32_MAX;

/// Every factor starts on a GPU cache line.
constexpr std::size_t kFactorAlignment = 128;

void check_options(const PoolOptions& options) {
  kCheckCreate.range("k", options.k, 1, kMaxWidth);
  kCheckCreate.range("the number of widths", std::ssize(options.widths), 1, kMaxPoolSlices);
  for (const std::int64_t width : options.widths) {
    kCheckCreate.range("a width", width, 1, kMaxWidth);
  }
  kCheckCreate.range("slots", options.slots, 1, kMaxSlots);
  kCheckCreate.range("max_rank", options.max_rank, 1, kMaxRank);
  kCheckCreate.floating("dtype", options.dtype);
}

std::string factor_name(char factor, std::size_t slice) { return concat(factor, '[', slice, ']'); }

/// Returns the slice's rank.
int check_slice(const AdapterSlice& slice, std::size_t index, const PoolOptions& options) {
  const std::string a = factor_name('a', index);
  const std::string b = factor_name('b', index);
  kCheckLoad.axes(a, slice.a, 2);
  const std::int64_t rank = slice.a.sizes[0];
  kCheckLoad.shape(a, slice.a, {rank, options.k});
  if (rank < 1 || rank > options.max_rank) {
    kCheckLoad.fail(a, " has rank ", rank, ", expected 1 to the pool's max_rank of ",
                    options.max_rank);
  }
  kCheckLoad.shape(b, slice.b, {options.widths[index], rank});
  kCheckLoad.floating(a, slice.a.dtype);
  kCheckLoad.floating(b, slice.b.dtype);
  if (!std::isfinite(slice.scale)) {
    kCheckLoad.fail("scale is ", slice.scale, ", expected a finite number");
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
    kCheckLoad.shape(name, values, {width});
    kCheckLoad.floating(name, values.dtype);
    const HostTensor source(values, stream);
    for (std::int64_t row = 0; row < width; ++row) {
      const float value = adjustments[row].*field = source.at(row, 0);
      if (!std::isfinite(value)) {
        kCheckLoad.fail(name, " is ", value, " at [", row, "], expected a finite value");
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

/// An adapter's factors on the host, already in the pool's type and layout.
class StagedFactors {
 public:
  StagedFactors(DType dtype, Stream stream) : dtype_(dtype), stream_(stream) {}

  /// Appends `elements` zeros, scatters `factor` over them, and returns where they start.
  template <class IndexOf>
  std::size_t append(const std::string& name, const TensorView& factor, std::int64_t elements,
                     const IndexOf& index_of) {
    const std::size_t offset = round_up(bytes_.size(), kFactorAlignment);
    bytes_.resize(offset + elements * size_of(dtype_));
    std::byte* data = bytes_.data() + offset;
    const HostTensor source(factor, stream_);
    if (factor.dtype == dtype_ && copy_if_finite(source.view(), data, index_of)) {
      return offset;
    }
    for (std::int64_t row = 0; row < factor.sizes[0]; ++row) {
      for (std::int64_t column = 0; column < factor.sizes[1]; ++column) {
        const std::int64_t index = index_of(row, column);
        const float value = source.at(row, column);
        store_float(data, dtype_, index, value);
        // Checked after rounding, which can overflow.
        if (!std::isfinite(load_float(data, dtype_, index))) {
          kCheckLoad.fail(name, " is ", value, " at [", row, ", ", column,
                          "], expected a value that is finite in ", dtype_);
        }
      }
    }
    return offset;
  }

  /// They end where the next factor will start.
  void append(std::span<const Adjustment> adjustments) {
    bytes_.resize(round_up(bytes_.size() + adjustments.size_bytes(), kFactorAlignment));
    std::ranges::copy_backward(std::as_bytes(adjustments), bytes_.end());
  }

  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  DType dtype_;
  Stream stream_;
  std::vector<std::byte> bytes_;
};

}  // namespace

AdapterPool::AdapterPool(PoolOptions options) : options_(std::move(options)) {
  check_options(options_);
  const auto slices = static_cast<int>(options_.widths.size());
  const auto slots = static_cast<int>(options_.slots);
  std::vector<std::int64_t> bounds{0};
  for (const std::int64_t width : options_.widths) bounds.push_back(bounds.back() + width);
  const std::vector<SliceEntry> entries(options_.slots * slices);
  std::vector<std::byte> table(table_bytes(slices, slots));
  std::memcpy(table.data(), bounds.data(), std::span(bounds).size_bytes());
  std::memcpy(&table[entries_offset(slices, 0)], entries.data(), std::span(entries).size_bytes());

  table_ = options_.allocator(table.size(), options_.device);
  upload(table_.get(), options_.device, table.data(), table.size(), options_.stream);
  slots_.resize(slots);
  view_ = {.table = table_.get(),
           .k = options_.k,
           .n = bounds.back(),
           .slices = slices,
           .slots = slots,
           .max_rank = static_cast<int>(options_.max_rank),
           .dtype = options_.dtype,
           .device = options_.device};
}

void AdapterPool::load(std::int64_t slot, std::span<const std::optional<AdapterSlice>> slices,
                       Stream stream) {
  const ProfilerRange range("AdapterPool.load");
  kCheckLoad.range("slot", slot, 0, view_.slots - 1);
  if (std::ssize(slices) != view_.slices) {
    kCheckLoad.fail("the adapter has ", slices.size(), " slices, expected ", view_.slices);
  }
  StagedFactors staged(view_.dtype, stream);
  std::vector<SliceEntry> entries(slices.size(), {.rank = 0});
  std::vector<std::pair<std::size_t, std::size_t>> offsets(slices.size());
  for (std::size_t index = 0; index < slices.size(); ++index) {
    const std::optional<AdapterSlice>& slice = slices[index];
    if (!slice) continue;
    const int rank = check_slice(*slice, index, options_);
    const std::int64_t stride = a_stride(view_.k);
    const BLayout b = b_layout(view_.device.type, options_.widths[index], rank);
    const std::vector<Adjustment> adjustments = read_adjustments(*slice, index, stream);
    entries[index] = {.rank = static_cast<std::int16_t>(rank),
                      .adjusted = !adjustments.empty(),
                      .scale = slice->scale};
    offsets[index].first =
        staged.append(factor_name('a', index), slice->a, rank * stride,
                      [&](std::int64_t r, std::int64_t k) { return r * stride + k; });
    staged.append(adjustments);
    offsets[index].second = staged.append(
        factor_name('b', index), slice->b, b.elements,
        [&](std::int64_t row, std::int64_t r) { return b.index(row, static_cast<int>(r)); });
  }

  Slot contents{.bytes = staged.bytes().size()};
  if (contents.bytes > 0) {
    contents.factors = options_.allocator(contents.bytes, view_.device);
    auto* factors = static_cast<std::byte*>(contents.factors.get());
    upload(factors, view_.device, staged.bytes().data(), contents.bytes, stream);
    for (std::size_t index = 0; index < slices.size(); ++index) {
      entries[index].a = factors + offsets[index].first;
      entries[index].b = factors + offsets[index].second;
    }
  }
  replace(slot, entries.data(), std::move(contents), stream);
}

void AdapterPool::unload(std::int64_t slot, Stream stream) {
  kCheckUnload.range("slot", slot, 0, view_.slots - 1);
  const std::vector<SliceEntry> entries(view_.slices);
  replace(slot, entries.data(), {}, stream);
}

void AdapterPool::replace(std::int64_t slot, const void* entries, Slot contents, Stream stream) {
  const std::lock_guard lock(mutex_);
  // The upload waits for the stream, so nothing on it still reads the factors freed below.
  upload(static_cast<std::byte*>(table_.get()) + entries_offset(view_.slices, slot), view_.device,
         entries, view_.slices * sizeof(SliceEntry), stream);
  slots_[slot] = std::move(contents);
}

std::size_t AdapterPool::bytes() const {
  const std::lock_guard lock(mutex_);
  std::size_t total = table_bytes(view_.slices, view_.slots);
  for (const Slot& slot : slots_) total += slot.bytes;
  return total;
}

}  // namespace linfuse
