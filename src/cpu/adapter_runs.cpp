#include "cpu/adapter_runs.h"

#include <algorithm>

namespace linfuse::cpu {

std::span<const AdapterRun> AdapterRuns::of(const AdapterData& adapters, Range tokens) {
  if (tokens == tokens_) return {runs_.data(), run_count_};
  tokens_ = tokens;

  // One integer holds the id and the token's place, and sorts by both.
  std::size_t count = 0;
  for (std::int64_t place = 0; place < tokens.size(); ++place) {
    const std::int64_t id = adapters.id(tokens.begin + place);
    if (id >= 0) order_[count++] = id * kMaxTileTokens + place;
  }
  const std::span order(order_.data(), count);
  std::sort(order.begin(), order.end());

  run_count_ = 0;
  AdapterRun* run = nullptr;
  for (std::int64_t& entry : order) {
    const SliceEntry* slices = slot_entries(adapters, entry / kMaxTileTokens);
    entry = tokens.begin + entry % kMaxTileTokens;
    if (run == nullptr || run->slices != slices || run->token_count == kMaxRunTokens) {
      run = &runs_[run_count_++];
      *run = {.slices = slices, .tokens = &entry, .token_count = 0};
    }
    ++run->token_count;
  }
  return {runs_.data(), run_count_};
}

}  // namespace linfuse::cpu
