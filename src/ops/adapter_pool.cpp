#include "linfuse/adapter_pool.h"

#include <cstring>
#include <iterator>
#include <utility>

#include "adapters/table_lock.h"
#include "core/check.h"
#include "core/device.h"
#include "core/profiler_range.h"
#include "ops/prepared_adapter.h"
#include "ops/slot_layout.h"

namespace linfuse {
namespace {

constexpr Check kCheckCreate{"AdapterPool"};
constexpr Check kCheckUnload{"AdapterPool.unload"};

// Far beyond any real layer; they keep an absurd argument from becoming a huge allocation.
constexpr std::int64_t kMaxSlots = 1 << 16;
constexpr std::int64_t kMaxTableSlots = 1 << 20;
constexpr std::int64_t kMaxWidth = INT32_MAX;

void check_options(const PoolOptions& options) {
  kCheckCreate.range("k", options.k, 1, kMaxWidth);
  kCheckCreate.range("the number of widths", std::ssize(options.widths), 1, kMaxPoolSlices);
  for (const std::int64_t width : options.widths) {
    kCheckCreate.range("a width", width, 1, kMaxWidth);
  }
  if (options.experts != 0) kCheckCreate.range("experts", options.experts, 1, kMaxExperts);
  kCheckCreate.range("slots", options.slots, 1,
                     std::min(kMaxSlots, kMaxTableSlots / table_slots_per_slot(options)));
  kCheckCreate.range("max_rank", options.max_rank, 1, kMaxRank);
  kCheckCreate.floating("dtype", options.dtype);
}

}  // namespace

AdapterPool::AdapterPool(PoolOptions options) : options_(std::move(options)) {
  check_options(options_);
  const auto slices = static_cast<int>(options_.widths.size());
  const auto slots = static_cast<int>(options_.slots);
  const int table_slots = slots * table_slots_per_slot(options_);
  std::vector<std::int64_t> bounds{0};
  for (const std::int64_t width : options_.widths) bounds.push_back(bounds.back() + width);
  const std::vector<SliceEntry> entries(std::int64_t{table_slots} * slices);
  std::vector<std::byte> table(table_bytes(slices, table_slots));
  std::memcpy(table.data(), bounds.data(), std::span(bounds).size_bytes());
  std::memcpy(&table[entries_offset(slices, 0)], entries.data(), std::span(entries).size_bytes());

  table_ = options_.allocator(table.size(), options_.device);
  upload(table_.get(), options_.device, table.data(), table.size(), options_.stream);
  slots_.resize(slots);
  if (options_.reserve) {
    const std::size_t bytes = reserved_slot_bytes(options_);
    const Buffer memory = options_.allocator(bytes * slots, options_.device);
    for (int slot = 0; slot < slots; ++slot) {
      slots_[slot] = {{memory, static_cast<std::byte*>(memory.get()) + slot * bytes}, bytes};
    }
  }
  view_ = {.table = table_.get(),
           .k = options_.k,
           .n = bounds.back(),
           .slices = slices,
           .slots = slots,
           .max_rank = static_cast<int>(options_.max_rank),
           .dtype = options_.dtype,
           .device = options_.device,
           .experts = static_cast<int>(options_.experts)};
}

void AdapterPool::load(std::int64_t slot, std::span<const std::optional<AdapterSlice>> slices,
                       Stream stream) {
  kCheckLoad.range("slot", slot, 0, view_.slots - 1);
  const bool keeps_host_memory = view_.device.type == DeviceType::kCpu && !options_.reserve;
  load(slot, prepare(slices, keeps_host_memory ? options_.allocator : allocate, stream), stream);
}

PreparedAdapter AdapterPool::prepare(std::span<const std::optional<AdapterSlice>> slices,
                                     const Allocator& host_allocator, Stream stream) const {
  const ProfilerRange range("AdapterPool.prepare");
  PreparedAdapter adapter;
  adapter.state_ =
      std::make_shared<PreparedAdapter::State>(options_, slices, host_allocator, stream);
  return adapter;
}

void AdapterPool::load(std::int64_t slot, const PreparedAdapter& adapter, Stream stream) {
  const ProfilerRange range("AdapterPool.load");
  kCheckLoad.range("slot", slot, 0, view_.slots - 1);
  const PreparedAdapter::State& prepared = *adapter.state_;
  prepared.check_fit(options_);
  if (options_.reserve) {
    const Slot& own = slots_[slot];
    if (prepared.bytes > own.bytes) {
      kCheckLoad.fail("with its gains and biases the adapter takes ", prepared.bytes,
                      " bytes, expected at most the ", own.bytes, " that max_rank reserves");
    }
    const std::span factors(static_cast<const std::byte*>(prepared.factors.get()), prepared.bytes);
    return replace(slot, prepared.entries_at(own.factors.get()).data(), factors, {}, stream);
  }
  Slot contents{prepared.factors, prepared.bytes};
  if (contents.bytes > 0 && view_.device.type != DeviceType::kCpu) {
    contents.factors = options_.allocator(contents.bytes, view_.device);
    upload(contents.factors.get(), view_.device, prepared.factors.get(), contents.bytes, stream);
  }
  const std::vector<SliceEntry> entries = prepared.entries_at(contents.factors.get());
  replace(slot, entries.data(), {}, std::move(contents), stream);
}

void AdapterPool::unload(std::int64_t slot, Stream stream) {
  kCheckUnload.range("slot", slot, 0, view_.slots - 1);
  const std::vector<SliceEntry> entries(options_.widths.size() * table_slots_per_slot(options_));
  replace(slot, entries.data(), {}, {}, stream);
}

void AdapterPool::replace(std::int64_t slot, const void* entries,
                          std::span<const std::byte> factors, Slot contents, Stream stream) {
  const std::lock_guard lock(mutex_);
  {
    const auto writing = lock_to_write(table_.get());
    if (!factors.empty()) {
      start_upload(slots_[slot].factors.get(), view_.device, factors.data(), factors.size(),
                   stream);
    }
    const int count = table_slots_per_slot(options_);
    start_upload(static_cast<std::byte*>(table_.get()) + entries_offset(view_.slices, slot * count),
                 view_.device, entries, sizeof(SliceEntry) * view_.slices * count, stream);
  }
  // After this, nothing on the stream still reads the factors that are freed below.
  synchronize(view_.device, stream);
  if (!options_.reserve) slots_[slot] = std::move(contents);
}

std::size_t AdapterPool::bytes() const {
  const std::lock_guard lock(mutex_);
  std::size_t total = table_bytes(view_.slices, view_.slots * table_slots_per_slot(options_));
  for (const Slot& slot : slots_) total += slot.bytes;
  return total;
}

}  // namespace linfuse
