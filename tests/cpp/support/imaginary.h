// Problems and devices for the planner, which reads no tensor and needs no device.
#pragma once

#include <array>

#include "core/device.h"
#include "ops/describe.h"

namespace linfuse::test {

inline constexpr DeviceInfo kLaptop{DeviceType::kCpu, 4};
inline constexpr std::array kDevices{
    kLaptop, DeviceInfo{DeviceType::kCpu, 96}, DeviceInfo{DeviceType::kCuda, 132, 90, 232448},
    DeviceInfo{DeviceType::kCuda, 108, 80, 166912}, DeviceInfo{DeviceType::kCuda, 58, 89, 101376}};

inline TensorView imaginary(std::uintptr_t number, DType dtype, Device device,
                            std::initializer_list<std::int64_t> sizes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<const void*>(number << 40U), dtype, device, sizes};
}

inline Problem problem_of(DeviceType type, DType dtype, int tokens, int k, int n, bool adapted) {
  const Device device{type};
  LinearArgs args{.x = imaginary(1, dtype, device, {tokens, k}),
                  .weight = WeightView::dense(imaginary(2, dtype, device, {n, k})),
                  .out = imaginary(3, dtype, device, {tokens, n})};
  if (adapted) {
    args.adapters = {imaginary(4, dtype, device, {}).data, k, n, 1, 16, 64, dtype, device};
    args.adapter_ids = imaginary(5, DType::kInt32, device, {tokens});
  }
  return describe(args);
}

}  // namespace linfuse::test
