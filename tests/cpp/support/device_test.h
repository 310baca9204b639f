// The fixture of tests that run once per device, as Suite.Name/cpu and Suite.Name/cuda.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/backend.h"

namespace linfuse::test {

class DeviceTest : public testing::TestWithParam<DeviceType> {
 public:
  static std::string name(const testing::TestParamInfo<DeviceType>& info) {
    return info.param == DeviceType::kCpu ? "cpu" : "cuda";
  }

 protected:
  void SetUp() override {
    if (Backend::find(GetParam()) == nullptr) GTEST_SKIP() << "no CUDA device or no CUDA build";
  }

  static Backend& backend() { return *Backend::find(GetParam()); }
  static bool on_gpu() { return GetParam() == DeviceType::kCuda; }
};

}  // namespace linfuse::test

#define LINFUSE_ON_EACH_DEVICE(Suite)                                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceType::kCpu, DeviceType::kCuda), \
                           DeviceTest::name)
