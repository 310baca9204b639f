// Activation, gate, residual and the one rounding, four outputs at a time.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/problem.h"
#include "cuda/common/float4.cuh"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda {

__device__ __forceinline__ Float4 activate(Activation activation, Float4 values) {
  with_activation(activation, [&](Activation known) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = linfuse::activate(known, values[i]);
  });
  return values;
}

__device__ __forceinline__ Float4 combine(Float4 gates, const Float4& ups) {
#pragma unroll
  for (int i = 0; i < 4; ++i) gates[i] = linfuse::combine(gates[i], ups[i]);
  return gates;
}

/// Four neighbours in a row of any floating type, of which the first `count` exist. They move as
/// one vector where their address allows it.
class Quad {
 public:
  __device__ __forceinline__ Quad(const Rows& rows, std::int64_t row, std::int64_t column,
                                  int count)
      : dtype_(rows.dtype), count_(count) {
    const int size = dtype_ == DType::kFloat32 ? 4 : 2;
    data_ = static_cast<std::byte*>(rows.data) + (row * rows.stride + column) * size;
    whole_ = count >= 4 && (reinterpret_cast<std::uintptr_t>(data_) & (4 * size - 1)) == 0;
  }

  /// The elements as they lie in memory, so that nothing waits for a load until they are needed.
  using Bits = uint4;

  [[nodiscard]] __device__ __forceinline__ Bits fetch() const {
    if (!whole_) return fetch_each();
    if (dtype_ == DType::kFloat32) return *reinterpret_cast<const uint4*>(data_);
    const uint2 pairs = *reinterpret_cast<const uint2*>(data_);
    return {pairs.x, pairs.y};
  }

  __device__ __forceinline__ static Float4 widen(Bits bits, DType dtype) {
    const auto widen_pairs = [&](auto convert) {
      return Float4{convert(bits.x & 0xFFFF), convert(bits.x >> 16), convert(bits.y & 0xFFFF),
                    convert(bits.y >> 16)};
    };
    if (dtype == DType::kBFloat16) return widen_pairs(bfloat16_to_float);
    if (dtype == DType::kFloat16) return widen_pairs(float16_to_float);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
  }

  [[nodiscard]] __device__ __forceinline__ Float4 load() const { return widen(fetch(), dtype_); }

  __device__ __forceinline__ void store(const Float4& v) const {
    if (!whole_) {
      store_each(data_, dtype_, count_, v);
    } else if (dtype_ == DType::kBFloat16) {
      *reinterpret_cast<uint2*>(data_) = {pack_pair<BFloat16>(v[0], v[1]),
                                          pack_pair<BFloat16>(v[2], v[3])};
    } else if (dtype_ == DType::kFloat16) {
      *reinterpret_cast<uint2*>(data_) = {pack_pair<Half>(v[0], v[1]), pack_pair<Half>(v[2], v[3])};
    } else {
      v.store(reinterpret_cast<float*>(data_));
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Bits fetch_each() const {
    const auto word = [&](int i) {
      return i < count_ ? reinterpret_cast<const std::uint32_t*>(data_)[i] : 0U;
    };
    const auto half = [&](int i) {
      return i < count_ ? reinterpret_cast<const std::uint16_t*>(data_)[i] : 0U;
    };
    if (dtype_ == DType::kFloat32) return {word(0), word(1), word(2), word(3)};
    return {half(0) | half(1) << 16, half(2) | half(3) << 16};
  }

  // The loop stays rolled, to keep the rare case out of the instruction cache.
  __device__ __forceinline__ static void store_each(void* data, DType dtype, int count, Float4 v) {
#pragma unroll 1
    for (int i = 0; i < min(count, 4); ++i) {
      store_float(data, dtype, i, v[0]);
      v = {v[1], v[2], v[3], 0.0F};
    }
  }

  std::byte* data_;
  DType dtype_;
  int count_;
  bool whole_;
};

__device__ __forceinline__ void add_residual_and_store(const Problem& problem, std::int64_t token,
                                                       int column, int count, Float4 values) {
  if (problem.residual.data != nullptr)
    values += Quad(problem.residual, token, column, count).load();
  Quad(problem.out, token, column, count).store(values);
}

}  // namespace linfuse::cuda
