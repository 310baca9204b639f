// The prologue's threads take a row in pieces of 8 inputs. These are its ways to read and write
// one.
#pragma once

#include "core/rows.h"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda::prologue {

inline constexpr int kPieceInputs = 8;

struct Piece {
  float values[kPieceInputs];
};

/// For rows of whole, aligned pieces. Nothing waits for a `fetch` until it is widened.
template <class T>
struct Vectors {
  using Bits = uint4;

  __device__ __forceinline__ static Bits fetch(const Rows& rows, std::int64_t row, int first,
                                               int k) {
    return first < k ? *at(rows, row, first) : Bits{};
  }

  __device__ __forceinline__ static void store(const Rows& rows, std::int64_t row, int first, int k,
                                               Bits bits) {
    if (first < k) *at(rows, row, first) = bits;
  }

  __device__ __forceinline__ static Piece widen(Bits bits) {
    const float2 a = unpack_pair<T>(bits.x);
    const float2 b = unpack_pair<T>(bits.y);
    const float2 c = unpack_pair<T>(bits.z);
    const float2 d = unpack_pair<T>(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ __forceinline__ static Bits round(const Piece& piece, DType /*dtype*/) {
    const float* v = piece.values;
    return {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]),
            pack_pair<T>(v[6], v[7])};
  }

  /// The largest magnitude, as the bits of a float, which puts a NaN above all others.
  __device__ __forceinline__ static unsigned largest(Bits bits) {
    constexpr unsigned kMagnitudes = 0x7FFF7FFF;
    const unsigned both = __vmaxu2(__vmaxu2(bits.x & kMagnitudes, bits.y & kMagnitudes),
                                   __vmaxu2(bits.z & kMagnitudes, bits.w & kMagnitudes));
    return __float_as_uint(unpack_pair<T>(max(both & 0xFFFF, both >> 16)).x);
  }

 private:
  __device__ __forceinline__ static Bits* at(const Rows& rows, std::int64_t row, int first) {
    return reinterpret_cast<Bits*>(static_cast<T*>(rows.data) + row * rows.stride + first);
  }
};

/// For the norm's weight alone.
template <>
struct Vectors<float> {
  using Bits = Piece;

  __device__ __forceinline__ static Bits fetch(const Rows& rows, std::int64_t /*row*/, int first,
                                               int k) {
    if (first >= k) return {};
    const auto* halves = reinterpret_cast<const float4*>(static_cast<float*>(rows.data) + first);
    const float4 a = halves[0];
    const float4 b = halves[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ __forceinline__ static Piece widen(const Bits& bits) { return bits; }
};

/// For any floating type, length and alignment.
struct Elements {
  using Bits = Piece;

  __device__ __forceinline__ static Bits fetch(const Rows& rows, std::int64_t row,
                                               std::int64_t first, std::int64_t k) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPieceInputs; ++i) {
      piece.values[i] = first + i < k ? rows.load(row, first + i) : 0.0F;
    }
    return piece;
  }

  __device__ __forceinline__ static void store(const Rows& rows, std::int64_t row,
                                               std::int64_t first, std::int64_t k,
                                               const Bits& bits) {
#pragma unroll
    for (int i = 0; i < kPieceInputs; ++i) {
      if (first + i < k) rows.store(row, first + i, bits.values[i]);
    }
  }

  __device__ __forceinline__ static Piece widen(const Bits& bits) { return bits; }

  __device__ __forceinline__ static Bits round(Piece piece, DType dtype) {
#pragma unroll
    for (float& value : piece.values) value = rounded_to(dtype, value);
    return piece;
  }
};

}  // namespace linfuse::cuda::prologue
