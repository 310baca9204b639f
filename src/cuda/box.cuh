// A box of rows in shared memory, and the copy that fills it from rows anywhere in global memory.
#pragma once

#include <cstddef>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/warp.cuh"

namespace linfuse::cuda {

/// Where a row's 16-byte `piece` lies. A box is panels of 128 bytes a row, swizzled as `wgmma` and
/// TMA do it, which also spreads the 8 rows of an `ldmatrix` over all banks.
template <int kRows>
__device__ __forceinline__ int box_offset(int row, int piece) {
  return (piece / 8 * kRows + row) * 128 + ((piece ^ row) & 7) * 16;
}

/// One thread's share of copying successive boxes, left to right, out of the same rows.
template <int kRows, int kRowBytes, int kThreads>
class BoxCopier {
  /// Of one row, that the threads copy at a time.
  static constexpr int kPieces = kRowBytes / 16 < 32 ? kRowBytes / 16 : 32;
  static constexpr int kRowsPerPass = kThreads / kPieces;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(kThreads % kPieces == 0 && kRows % kRowsPerPass == 0);

 public:
  /// `row_start(row)` is null for a row that does not exist, which keeps whatever the box held.
  /// Past `row_bytes`, a multiple of 16, the others read as zeros. Whole warps call this.
  template <class RowStart>
  __device__ __forceinline__ BoxCopier(int thread, const RowStart& row_start, int row_bytes)
      : first_row_(thread / kPieces), piece_(thread % kPieces), row_bytes_(row_bytes) {
    // Finding a row is slow, so the threads that share some rows find one each.
#pragma unroll
    for (int first = 0; first < kPasses; first += kPieces) {
      const int mine = min(first + piece_, kPasses - 1);
      const auto found =
          reinterpret_cast<std::uint64_t>(row_start(first_row_ + mine * kRowsPerPass));
#pragma unroll
      for (int pass = first; pass < first + kPieces && pass < kPasses; ++pass) {
        const std::uint64_t start = __shfl_sync(kAllLanes, found, pass - first, kPieces);
        rows_[pass] = reinterpret_cast<const std::byte*>(start) + 16 * piece_;
        present_ |= (start != 0 ? 1U : 0U) << pass;
      }
    }
  }

  __device__ __forceinline__ void copy(SharedAddress box, int index) const {
    const unsigned offset = index * kRowBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const SharedAddress destination =
          box + box_offset<kRows>(first_row_ + pass * kRowsPerPass, piece_);
#pragma unroll
      for (int sweep = 0; sweep < kRowBytes; sweep += 16 * kPieces) {
        copy_async(destination + sweep * kRows, rows_[pass] + offset + sweep, present_ & 1U << pass,
                   offset + sweep + 16 * piece_ >= row_bytes_);
      }
    }
  }

 private:
  const std::byte* rows_[kPasses];
  unsigned present_ = 0;
  int first_row_;
  int piece_;
  int row_bytes_;
};

}  // namespace linfuse::cuda
