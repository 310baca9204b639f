#include <atomic>
#include <map>

#include "cuda/common/go_signal.h"
#include "cuda/common/runtime.h"

namespace linfuse::cuda {
namespace {

constexpr int kWords = 1024;
__device__ std::uint64_t words[kWords];

std::uint64_t* words_of_context() {
  thread_local std::map<std::uint64_t, void*> known;
  void*& address = known[context_id()];
  if (address == nullptr) {
    const RelaxedCapture relaxed;  // the first look-up loads them
    check(cudaGetSymbolAddress(&address, words), "finding the kernels' signals");
  }
  return static_cast<std::uint64_t*>(address);
}

}  // namespace

GoSignal GoSignal::make() {
  static std::atomic<std::uint64_t> calls;
  const std::uint64_t call = ++calls;
  return {words_of_context() + call % kWords, 2 * call};
}

}  // namespace linfuse::cuda
