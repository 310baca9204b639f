// The product behind borrowed adapters: each token is multiplied by a matrix of its own, which is
// read where the caller keeps it. A LoRA call is two of them, the shrink and the expand.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "core/rows.h"
#include "core/scratch.h"
#include "linfuse/linear.h"

namespace linfuse::gather {

/// One token's matrix. With no outputs it leaves the token alone; with no inputs it gives 0 ·
/// scale.
struct Factor {
  const std::byte* data = nullptr;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::int64_t output_stride = 0;  ///< in elements
  std::int64_t input_stride = 0;
  float scale = 1.0F;
};

/// Factors at one distance from each other, chosen by ids on the device.
struct Stack {
  Factor first;
  std::int64_t slot_bytes = 0;
  std::int64_t slots = 0;
  Rows ids;

  /// Tokens with one key have one factor.
  [[nodiscard]] LINFUSE_SHARED std::int64_t key(std::int64_t token) const {
    const std::int64_t index = token * ids.stride;
    return ids.dtype == DType::kInt32 ? static_cast<const std::int32_t*>(ids.data)[index]
                                      : static_cast<const std::int64_t*>(ids.data)[index];
  }

  [[nodiscard]] LINFUSE_SHARED Factor at(std::int64_t key) const {
    if (key < 0) return {};
    if (key >= slots) return {.outputs = first.outputs, .scale = NAN};
    Factor factor = first;
    factor.data += key * slot_bytes;
    return factor;
  }
};

/// Factors at any addresses, each for a run of tokens. It travels as a kernel's argument.
struct Table {
  static constexpr int kMaxRuns = 128;

  struct Run {
    const std::byte* data = nullptr;
    std::int32_t end_token = 0;
    std::int32_t rank = 0;
  };

  std::int64_t width = 0;  ///< the size of the axis that is not the rank
  bool shrinks = false;    ///< whether the rank counts outputs
  bool transposed = true;  ///< whether inputs are neighbours
  int count = 0;
  Run runs[kMaxRuns] = {};

  [[nodiscard]] LINFUSE_SHARED std::int64_t key(std::int64_t token) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (token < runs[middle].end_token) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  [[nodiscard]] LINFUSE_SHARED Factor at(std::int64_t key) const {
    const std::int64_t rank = runs[key].rank;
    const std::int64_t outputs = shrinks ? rank : width;
    const std::int64_t inputs = shrinks ? width : rank;
    return {runs[key].data, outputs, inputs, transposed ? inputs : 1, transposed ? 1 : outputs};
  }
};

/// out[t] = scale · factor(t) · x[t], rounded once
struct Product {
  Device device;
  DType dtype = DType::kFloat32;  ///< of the factors
  std::int64_t tokens = 0;
  std::int64_t max_outputs = 0;
  std::int64_t max_inputs = 0;
  Rows x;
  Rows out;
  bool accumulates = false;  ///< adds to `out`
  /// The launch before it is this call's shrink, which writes nothing but x.
  bool follows_shrink = false;
};

/// x · Aᵀ in fp32, in a call's scratch.
inline Rows carve_shrunk(std::int64_t tokens, std::int64_t rank, ScratchCarver& carver) {
  return {carver.take<float>(tokens * rank), rank, DType::kFloat32};
}

constexpr std::string_view kernel_name(DeviceType device) {
  return device == DeviceType::kCpu ? "cpu_gather" : "cuda_gather";
}

/// `Source` is Stack or Table. The back ends never see an empty output.
template <class Source>
void run(const Product& product, const Source& source, Stream stream) {
  if (product.tokens == 0 || product.max_outputs == 0) return;
  if (product.device.type == DeviceType::kCuda) {
    cuda::run(product, source, stream);
  } else {
    cpu::run(product, source);
  }
}

}  // namespace linfuse::gather
