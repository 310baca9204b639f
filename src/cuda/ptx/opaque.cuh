#pragma once

namespace linfuse::cuda {

/// Hides how `pointer` came about. Loads at constant offsets from it then share its registers,
/// where the compiler would give each a running pointer of its own.
template <class T>
__device__ __forceinline__ const T* opaque(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

}  // namespace linfuse::cuda
