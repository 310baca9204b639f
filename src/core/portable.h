// For the few definitions that host and device code share.
#pragma once

#ifdef __CUDACC__
#define LINFUSE_SHARED __host__ __device__ __forceinline__
#else
#define LINFUSE_SHARED inline
#endif

namespace linfuse {

template <class Int, class Divisor>
LINFUSE_SHARED constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + static_cast<Int>(divisor) - 1) / static_cast<Int>(divisor);
}

template <class Int, class Multiple>
LINFUSE_SHARED constexpr Int round_up(Int value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Int>(multiple);
}

}  // namespace linfuse
