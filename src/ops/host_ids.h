#pragma once

#include "adapters/pool_table.h"
#include "core/check.h"

namespace linfuse {

/// Only the CPU can look at ids without waiting for a device.
inline void check_ids_on_host(const Check& check, const Problem& problem, int experts = 1,
                              std::string_view where = "") {
  const AdapterData& adapters = problem.adapters;
  const int slots = adapters.slots / experts;
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    const std::int64_t id = adapters.id(token);
    if (id < 0 || (id < slots && is_loaded(adapters, id * experts))) continue;
    check.fail("adapter_ids is ", id, " for token ", token, ", which is ",
               id < slots ? "an empty slot" : concat("past the pool's ", slots, " slots"), where,
               "; expected a loaded slot, or a negative id for no adapter");
  }
}

}  // namespace linfuse
