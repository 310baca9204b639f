// The pool owns its table, so a block may fetch it ahead of the ids that will index it.
#pragma once

#include "adapters/pool_table.h"
#include "cuda/lora/sizes.h"

namespace linfuse::cuda::lora {

/// One of `kThreads` threads' share. Its loads are in flight until `store`.
template <int kThreads>
class TableCopy {
  static constexpr int kThreadWords = ceil_div(kCopiedTableWords, kThreads);

 public:
  __device__ __forceinline__ explicit TableCopy(const AdapterData& adapters) : adapters_(adapters) {
    const int words = table_bytes(adapters.slices, adapters.slots) / 8;
    const bool wanted = adapters.table != nullptr && !adapters.staged;
    count_ = wanted && words <= kCopiedTableWords ? words : 0;
    for_own([&](int i, int word) {
      words_[i] = __ldcg(static_cast<const std::uint64_t*>(adapters.table) + word);
    });
  }

  /// Returns the adapters with their table in `copy`, if it fits. A barrier among the threads must
  /// follow.
  __device__ __forceinline__ AdapterData store(std::uint64_t (&copy)[kCopiedTableWords]) const {
    for_own([&](int i, int word) { copy[word] = words_[i]; });
    AdapterData adapters = adapters_;
    if (count_ > 0) adapters.table = copy;
    return adapters;
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_own(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kThreadWords; ++i) {
      const int word = i * kThreads + threadIdx.x % kThreads;
      if (word < count_) visit(i, word);
    }
  }

  const AdapterData& adapters_;
  int count_;
  std::uint64_t words_[kThreadWords];
};

}  // namespace linfuse::cuda::lora
