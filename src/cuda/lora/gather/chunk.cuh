// Eight neighbouring inputs of a row in the caller's memory, which may be aligned in any way.
#pragma once

#include <cstdint>

#include "adapters/gather.h"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda::gathered {

using gather::Factor;
using gather::Product;

inline constexpr int kChunk = 8;

/// Where the chunks of one row lie.
struct Line {
  const std::byte* data;
  std::int64_t stride;
  std::int64_t inputs;
  DType dtype;
};

/// The last row stands in for those past it.
__device__ __forceinline__ Line line_of(const Factor& factor, DType dtype, std::int64_t row) {
  const std::int64_t present = row < factor.outputs ? row : factor.outputs - 1;
  const int size = dtype == DType::kFloat32 ? 4 : 2;
  return {factor.data + present * factor.output_stride * size, factor.input_stride, factor.inputs,
          dtype};
}

/// A chunk that one load brings. Inputs past the row's end are 0, here and in LooseChunk.
template <class T>
struct PackedChunk {
  using Element = T;
  static constexpr bool kPacked = true;

  uint4 bits;

  __device__ __forceinline__ static PackedChunk at(const Line& line, std::int64_t k) {
    if (k >= line.inputs) return {};
    return {*reinterpret_cast<const uint4*>(line.data + 2 * k)};
  }

  __device__ __forceinline__ float operator[](int i) const {
    const std::uint32_t pair = i < 2 ? bits.x : i < 4 ? bits.y : i < 6 ? bits.z : bits.w;
    return i % 2 == 0 ? unpack_pair<T>(pair).x : unpack_pair<T>(pair).y;
  }
};

/// A chunk of any type, length and stride.
struct LooseChunk {
  static constexpr bool kPacked = false;

  float values[kChunk];

  __device__ __forceinline__ static LooseChunk at(const Line& line, std::int64_t k) {
    LooseChunk chunk{};
    // The branch is outside the loop, so that the eight loads are in flight together.
    const auto load_as = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (k + i < line.inputs)
          chunk.values[i] = load_float(line.data, dtype, (k + i) * line.stride);
      }
    };
    if (line.dtype == DType::kFloat32) {
      load_as(DType::kFloat32);
    } else if (line.dtype == DType::kFloat16) {
      load_as(DType::kFloat16);
    } else {
      load_as(DType::kBFloat16);
    }
    return chunk;
  }

  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

/// Calls `visit(Chunk{})` with the kind of chunk that reads `factor`.
template <class Visit>
__device__ __forceinline__ void with_chunk(const Factor& factor, DType dtype, bool may_pack,
                                           const Visit& visit) {
  const bool packed = may_pack && dtype != DType::kFloat32 && factor.input_stride == 1 &&
                      (factor.inputs | factor.output_stride) % kChunk == 0 &&
                      reinterpret_cast<std::uintptr_t>(factor.data) % sizeof(uint4) == 0;
  if (!packed) {
    visit(LooseChunk{});
  } else if (dtype == DType::kFloat16) {
    visit(PackedChunk<Half>{});
  } else {
    visit(PackedChunk<BFloat16>{});
  }
}

}  // namespace linfuse::cuda::gathered
