#include "adapters/table_lock.h"

#include <array>
#include <cstdint>

namespace linfuse {
namespace {

struct alignas(64) TableLock {
  /// Whoever waits for `access` holds this, so that calls which overlap can't keep a load out.
  std::mutex turn;
  std::shared_mutex access;
};

/// Pools that share a lock only wait for each other a little more.
TableLock& lock_of(const void* table) {
  constexpr unsigned kBits = 8;
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  static std::array<TableLock, 1U << kBits> locks;
  return locks[reinterpret_cast<std::uintptr_t>(table) * kGoldenRatio >> (64 - kBits)];
}

}  // namespace

std::shared_lock<std::shared_mutex> lock_to_read(const void* table) {
  if (table == nullptr) return {};
  TableLock& lock = lock_of(table);
  const std::lock_guard turn(lock.turn);
  return std::shared_lock(lock.access);
}

std::array<std::shared_lock<std::shared_mutex>, 2> lock_to_read(const void* first,
                                                                const void* second) {
  // A waiting load would come between two takings of one lock, or two orders of taking both.
  if (&lock_of(second) < &lock_of(first)) std::swap(first, second);
  const bool same = first != nullptr && &lock_of(first) == &lock_of(second);
  return {lock_to_read(first), lock_to_read(same ? nullptr : second)};
}

std::unique_lock<std::shared_mutex> lock_to_write(const void* table) {
  TableLock& lock = lock_of(table);
  const std::lock_guard turn(lock.turn);
  return std::unique_lock(lock.access);
}

}  // namespace linfuse
