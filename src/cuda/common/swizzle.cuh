#pragma once

#include <algorithm>

namespace linfuse::cuda {

/// Where a row's 16-byte `piece` lies, so that any 8 rows have the same piece in different banks.
/// Up to 128 bytes a row, this is TMA's swizzle.
template <int kRowBytes>
__device__ __forceinline__ int swizzled(int row, int piece) {
  const int offset = row * kRowBytes;
  const int line = kRowBytes <= 128 ? offset >> 7 : row;
  return offset + (piece ^ (line & (std::min(kRowBytes, 128) / 16 - 1))) * 16;
}

}  // namespace linfuse::cuda
