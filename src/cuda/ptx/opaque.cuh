#pragma once

#include <concepts>

namespace linfuse::cuda {

/// Hides how `pointer` came about. Loads at constant offsets from it then share its registers,
/// where the compiler would give each a running pointer of its own.
template <class T>
__device__ __forceinline__ const T* opaque(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

/// Has `value` worked out here, and what follows from it no earlier: not ahead of a loop, say.
template <std::integral Word>
__device__ __forceinline__ Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace linfuse::cuda
