// `load_matrices` and its inverse, with each 8 x 8 matrix transposed on the way.
#pragma once

#include <cstdint>

#include "cuda/ptx/hopper.cuh"
#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

__device__ __forceinline__ void load_transposed(std::uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_transposed(std::uint32_t (&out)[2], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(out[0]), "=r"(out[1])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void store_transposed(SharedAddress row, const std::uint32_t (&in)[4]) {
  LINFUSE_HOPPER_ASM(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
      "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
      : "memory");
}

__device__ __forceinline__ void store_transposed(SharedAddress row, const std::uint32_t (&in)[2]) {
  LINFUSE_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
                     "r"(in[0]), "r"(in[1])
                     : "memory");
}

}  // namespace linfuse::cuda
