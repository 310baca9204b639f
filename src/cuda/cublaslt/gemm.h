// A plain product on cuBLASLt, which is loaded on first use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device.h"
#include "core/rows.h"

namespace linfuse::cuda {

/// out [tokens, n] = x [tokens, k] · weight [n, k]ᵀ, summed in fp32 and never in TF32.
struct Gemm {
  std::int64_t tokens;
  std::int64_t n;
  std::int64_t k;
  Rows x;
  Rows weight;
  Rows out;  ///< of x's type, or fp32
};

/// What NVIDIA recommends.
std::size_t gemm_workspace_bytes(const DeviceInfo& device);

/// Launches on the current device, or returns false if cuBLASLt has no kernel for `gemm`.
bool try_gemm(const Gemm& gemm, void* workspace, std::size_t workspace_bytes, Stream stream);

}  // namespace linfuse::cuda
