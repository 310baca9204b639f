// Non-owning views of the caller's memory.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "linfuse/export.h"

namespace linfuse {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,  ///< PyTorch's float8_e4m3fn, which has no infinities
  kFloat8E5M2,
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`. The CPU back end ignores it and finishes before it returns.
using Stream = void*;

/// Sizes and strides count elements. Inputs are never written through `data`.
struct TensorView {
  static constexpr int kMaxAxes = 8;

  TensorView() = default;
  /// Empty `strides` mean contiguous and row-major.
  LINFUSE_API TensorView(const void* data, DType dtype, Device device,
                         std::span<const std::int64_t> sizes,
                         std::span<const std::int64_t> strides = {});
  LINFUSE_API TensorView(const void* data, DType dtype, Device device,
                         std::initializer_list<std::int64_t> sizes,
                         std::initializer_list<std::int64_t> strides = {});

  [[nodiscard]] LINFUSE_API std::int64_t elements() const;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int axes = 0;
  std::array<std::int64_t, kMaxAxes> sizes{};
  std::array<std::int64_t, kMaxAxes> strides{};
};

/// Whether the last axis is contiguous and one stride steps through all the others. `linear` and
/// `add_lora` need this of their matrices, as they never copy an argument.
LINFUSE_API bool is_row_major(const TensorView& tensor);

/// False if each axis steps past everything that the axes of smaller strides reach.
LINFUSE_API bool may_overlap_itself(const TensorView& tensor);

}  // namespace linfuse
