#pragma once

#include "adapters/pool_table.h"
#include "core/check.h"

namespace linfuse {

/// Only the CPU can look at ids without waiting for a device.
inline void check_ids_on_host(const Check& check, const Problem& problem) {
  const AdapterData& adapters = problem.adapters;
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    const std::int64_t id = adapters.id(token);
    if (id < 0 || is_loaded(adapters, id)) continue;
    check.fail("adapter_ids is ", id, " for token ", token, ", which is ",
               id < adapters.slots ? "an empty slot"
                                   : concat("past the pool's ", adapters.slots, " slots"),
               "; expected a loaded slot, or a negative id for no adapter");
  }
}

}  // namespace linfuse
