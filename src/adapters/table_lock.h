// Keeps a pool's table still while a call reads it on the CPU, or queues its launches on a GPU.
// A call knows a pool only by the address of its table, so that is what finds the lock.
#pragma once

#include <array>
#include <mutex>
#include <shared_mutex>

namespace linfuse {

/// Locks nothing for a null table.
[[nodiscard]] std::shared_lock<std::shared_mutex> lock_to_read(const void* table);
/// Two tables, either of which may be null.
[[nodiscard]] std::array<std::shared_lock<std::shared_mutex>, 2> lock_to_read(const void* first,
                                                                              const void* second);
[[nodiscard]] std::unique_lock<std::shared_mutex> lock_to_write(const void* table);

}  // namespace linfuse
