// On a driver that is too old for the build, the GPU is refused clearly and the CPU works.
#ifdef LINFUSE_OLD_DRIVER

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "linfuse/linfuse.h"

namespace linfuse::test {
namespace {

[[noreturn]] void use_both_devices() {
  // The CUDA runtime then finds a library of this name already loaded.
  if (dlopen(LINFUSE_OLD_DRIVER, RTLD_NOW) == nullptr) std::abort();
  try {
    allocate(1, {DeviceType::kCuda, 0});
  } catch (const DeviceError& error) {
    std::cerr << error.what();
  }
  const float three = 3;
  float product = 0;
  const TensorView x(&three, DType::kFloat32, {}, {1, 1});
  const Plan plan(LinearArgs{x, WeightView::dense(x), {&product, DType::kFloat32, {}, {1, 1}}});
  const Buffer scratch = allocate(plan.scratch_bytes(), {});
  plan.run({scratch.get(), plan.scratch_bytes()});
  std::_Exit(static_cast<int>(product));
}

TEST(OldDriverDeathTest, BothVersionsAreNamedAndTheCpuWorks) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which has no driver yet
  EXPECT_EXIT(use_both_devices(), testing::ExitedWithCode(9),
              "needs an NVIDIA driver for CUDA 1[2-9].0 or later, and the one here is for 11.4");
}

}  // namespace
}  // namespace linfuse::test

#endif
