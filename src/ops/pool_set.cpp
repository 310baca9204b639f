// AdapterPool::set: the pool's own device checks the factors and lays them out.
#include <vector>

#include "adapters/slot_write.h"
#include "adapters/table_lock.h"
#include "core/backend.h"
#include "core/profiler_range.h"
#include "ops/slot_layout.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"AdapterPool.set"};

TensorView as_seen_from(Device device, TensorView factor, const std::string& name) {
  if (factor.device == device) return factor;
  if (factor.device.type == DeviceType::kCpu) {
    factor.data = cuda::address_of_pinned(factor.data, device.index);
    if (factor.data != nullptr) return factor;
  }
  kCheck.fail(name, " is on ", factor.device, ", expected it on ", device,
              device.type == DeviceType::kCuda ? " or in pinned memory" : "");
}

void run_on_host(const SlotWrite& job) {
  for (int expert = 0; expert < job.experts; ++expert) {
    for (int slice = 0; slice < job.slices; ++slice) job.write_entry(slice, expert);
  }
  for (int factor = 0; factor < 2 * job.slices; ++factor) {
    for (int expert = 0; expert < job.factors[factor].count; ++expert) {
      for (std::int64_t group = 0; group < job.factors[factor].groups(); ++group) {
        job.write_group(factor, expert, group);
      }
    }
  }
}

}  // namespace

void AdapterPool::set(std::int64_t slot, std::span<const std::optional<AdapterSlice>> slices,
                      Stream stream) {
  const ProfilerRange range("AdapterPool.set");
  if (!options_.reserve) kCheck.fail("the pool was made without reserve, expected it with");
  kCheck.range("slot", slot, 0, view_.slots - 1);
  check_slice_count(kCheck, slices.size(), options_);
  auto* const memory = static_cast<std::byte*>(slots_[slot].factors.get());
  const int experts = table_slots_per_slot(options_);
  auto* const entries = reinterpret_cast<SliceEntry*>(static_cast<std::byte*>(table_.get()) +
                                                      entries_offset(view_.slices, slot * experts));
  std::vector<SlotWrite> jobs;
  std::size_t used = 0;
  for (std::size_t index = 0; index < slices.size(); ++index) {
    if (index % SlotWrite::kMaxSlices == 0) {
      jobs.push_back({.device = view_.device,
                      .dtype = view_.dtype,
                      .experts = experts,
                      .pool_slices = view_.slices,
                      .in_table = entries + index});
    }
    SlotWrite& job = jobs.back();
    const std::ptrdiff_t own = job.slices++;
    job.entries[own] = {.rank = 0};
    const std::optional<AdapterSlice>& slice = slices[index];
    if (!slice) continue;
    if (slice->gain || slice->bias) kCheck.fail("got a gain or a bias, expected those in load");
    const SlicePlace place(options_, index, check_slice(kCheck, *slice, index, options_), used);
    used = place.end;
    job.entries[own] = place.entry(memory, slice->scale);
    const TensorView a = as_seen_from(view_.device, slice->a, factor_name('a', index));
    const TensorView b = as_seen_from(view_.device, slice->b, factor_name('b', index));
    job.factors[2 * own] = FactorCopy::of_a(a, memory + place.a, place.a_step);
    job.factors[2 * own + 1] =
        FactorCopy::of_b(b, view_.device.type, memory + place.b, place.b_step);
  }

  const auto writing = lock_to_write(table_.get());
  for (const SlotWrite& job : jobs) {
    if (view_.device.type == DeviceType::kCuda) {
      cuda::run(job, stream);
    } else {
      run_on_host(job);
    }
  }
}

}  // namespace linfuse
