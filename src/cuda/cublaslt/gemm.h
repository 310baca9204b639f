// A product on cuBLASLt.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device.h"
#include "core/rows.h"

namespace linfuse::cuda {

/// out [tokens, n] = x [tokens, k] · weight [n, k]ᵀ, summed in fp32, or in int32 for int8.
struct Gemm {
  struct Operand {
    Rows rows;
    bool transposed = false;  ///< an input whose rows in memory run along its other axis
    std::int64_t batch_stride = 0;
  };

  std::int64_t tokens;
  std::int64_t n;
  std::int64_t k;
  Operand x;
  Operand weight;
  Operand out;
  int batches = 1;
  const void* bias = nullptr;  ///< n values of out's type
  /// For fp8 alone: on the device, one fp32 each, or with `row_scales` one for each of their rows.
  const void* x_scale = nullptr;
  const void* weight_scale = nullptr;
  bool row_scales = false;
  bool fast_accum = false;
  bool allow_tf32 = false;
};

bool takes_row_scales(const DeviceInfo& device);

/// What NVIDIA recommends.
std::size_t gemm_workspace_bytes(const DeviceInfo& device);

/// On the current device. It reads no operand.
bool has_algorithm(const Gemm& gemm, std::size_t workspace_bytes);

/// Launches on the current device, or returns false if cuBLASLt has no kernel for `gemm`.
bool try_gemm(const Gemm& gemm, void* workspace, std::size_t workspace_bytes, Stream stream);

}  // namespace linfuse::cuda
