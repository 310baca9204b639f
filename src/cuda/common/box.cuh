// A box of rows in shared memory, and the copy that fills it from rows anywhere in global memory.
#pragma once

#include <cstddef>

#include "cuda/common/warp.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace linfuse::cuda {

/// Where a row's 16-byte `piece` lies. A box is panels of 128 bytes a row, swizzled as `wgmma` and
/// TMA do it, which also spreads the 8 rows of an `ldmatrix` over all banks.
__device__ __forceinline__ int box_offset(int rows, int row, int piece) {
  return (static_cast<unsigned>(piece) / 8 * rows + row) * 128 + ((piece ^ row) & 7) * 16;
}

/// One thread's share of filling the first `rows` rows of a box of `box_rows`, for rows whose
/// `row_start(row)` is quick to find. It copies box `index` along them; past `row_bytes`, a
/// multiple of 16, they read as zeros.
template <int kRowBytes, int kThreads, class RowStart>
__device__ __forceinline__ void copy_box(SharedAddress box, int box_rows, int rows, int index,
                                         int row_bytes, const RowStart& row_start) {
  constexpr int kPieces = kRowBytes / 16 < kThreads ? kRowBytes / 16 : kThreads;
  const int piece = threadIdx.x % kPieces;
  const unsigned offset = index * kRowBytes + 16 * piece;
#pragma unroll 4
  for (int row = threadIdx.x % kThreads / kPieces; row < rows; row += kThreads / kPieces) {
    const SharedAddress destination = box + box_offset(box_rows, row, piece);
    const std::byte* source = row_start(row) + offset;
#pragma unroll
    for (int sweep = 0; sweep < kRowBytes; sweep += 16 * kPieces) {
      copy_async(destination + sweep * box_rows, source + sweep, 1, offset + sweep >= row_bytes);
    }
  }
}

/// Like `copy_box`, for rows that are slow to find: it remembers where each starts.
template <int kRows, int kRowBytes, int kThreads>
class BoxCopier {
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kRowsPerPass = kThreads / kPieces;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(32 % kPieces == 0 && kRows % kRowsPerPass == 0);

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

  __device__ __forceinline__ void copy(SharedAddress box, int box_rows, int index) const {
    const unsigned offset = index * kRowBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async<true>(box + box_offset(box_rows, first_row_ + pass * kRowsPerPass, piece_),
                       rows_[pass] + offset, present_ & 1U << pass,
                       offset + 16 * piece_ >= row_bytes_);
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
