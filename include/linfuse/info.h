// What this build of the library contains.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "linfuse/export.h"
#include "linfuse/tensor.h"

namespace linfuse {

/// The kernels of `linear` and `add_lora`, in the order in which the planner asks them.
LINFUSE_API std::vector<std::string_view> kernel_names();

/// What a format's scales can be.
enum class ScaleType : std::uint8_t {
  kFloat,  ///< any value of fp32, fp16 or bf16
  kE8M0,   ///< a power of two, kept as its exponent plus 127
  kE4M3,
};

struct FormatDescription {
  std::string_view name;
  int bits = 0;                     ///< of a code; 0 if it is not quantised
  DType code_dtype = DType::kInt8;  ///< in which `pack_quantized` takes its codes
  bool zero_points = false;         ///< whether it may have them
  bool quantizes_inputs = false;    ///< whether x may take it too (W8A8)
  int group_size = 0;               ///< its own, if it always has groups
  ScaleType scales = ScaleType::kFloat;
};

/// Each `Format`, at the index of its value.
LINFUSE_API std::vector<FormatDescription> formats();

/// Names and values for people to read: the version, the CUDA targets, the CPU's vector target.
LINFUSE_API std::vector<std::pair<std::string, std::string>> build_info();

}  // namespace linfuse
