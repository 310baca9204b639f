// Element types, and reading and writing one element of a type known only at run time.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/portable.h"
#include "linfuse/tensor.h"

namespace linfuse {

/// A sum of this many int8 products, each up to 128², may pass the reach of int32.
inline constexpr std::int64_t kInt32Products = 1 << 17;

LINFUSE_SHARED constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kInt8: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kInt64: return 8;
  }
  return 0;
}

constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_fp8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

constexpr bool is_integer(DType dtype) { return !is_floating(dtype) && !is_fp8(dtype); }

LINFUSE_SHARED float float_of(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

LINFUSE_SHARED std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

LINFUSE_SHARED float bfloat16_to_float(std::uint16_t bits) {
  return float_of(std::uint32_t{bits} << 16U);
}

LINFUSE_SHARED std::uint16_t float_to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = bits_of(value);
  const std::uint32_t nearest_even = bits + 0x7FFFU + ((bits >> 16U) & 1U);
  return static_cast<std::uint16_t>(std::isnan(value) ? 0x7FC0U : nearest_even >> 16U);
#endif
}

LINFUSE_SHARED float float16_to_float(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude < 0x0400U) {  // subnormal
    return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  return float_of(sign | ((magnitude << 13U) + (rebias << 23U)));
#endif
}

LINFUSE_SHARED std::uint16_t float_to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const std::uint32_t sign = (bits_of(value) >> 16U) & 0x8000U;
  const float magnitude = std::fabs(value);
  std::uint32_t result = 0;
  if (!(magnitude < 65520.0F)) {
    result = std::isnan(value) ? 0x7E00U : 0x7C00U;
  } else if (magnitude < 0x1p-14F) {
    // Floats from 0.5 up are spaced like fp16's subnormals, so the addition does the rounding.
    result = bits_of(magnitude + 0.5F) - bits_of(0.5F);
  } else {
    const std::uint32_t bits = bits_of(magnitude) - ((127U - 15U) << 23U);
    result = (bits + 0x0FFFU + ((bits >> 13U) & 1U)) >> 13U;
  }
  return static_cast<std::uint16_t>(sign | result);
#endif
}

/// Element `index` of a floating-point array.
LINFUSE_SHARED float load_float(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::kBFloat16 ? bfloat16_to_float(bits) : float16_to_float(bits);
}

LINFUSE_SHARED float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat16) return float16_to_float(float_to_float16(value));
  return dtype == DType::kBFloat16 ? bfloat16_to_float(float_to_bfloat16(value)) : value;
}

/// Element `index` of an int32 or int64 array.
LINFUSE_SHARED std::int64_t load_index(const void* data, DType dtype, std::int64_t index) {
  return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[index]
                                : static_cast<const std::int64_t*>(data)[index];
}

/// Rounds to nearest even.
LINFUSE_SHARED void store_float(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == DType::kBFloat16 ? float_to_bfloat16(value) : float_to_float16(value);
  }
}

}  // namespace linfuse
