// The tuned CPU kernels on each Highway target that this machine can run, not only its best.
#include "cpu/targets.h"

// After the choice of targets.
#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <new>
#include <numbers>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/dtype.h"
#include "support/integer_matrix.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

std::vector<std::int64_t> runnable_targets() {
  std::vector<std::int64_t> targets;
  for (std::int64_t rest = hwy::SupportedTargets() & HWY_TARGETS; rest != 0; rest &= rest - 1) {
    targets.push_back(rest & -rest);
  }
  return targets;
}

class CpuTargets : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(cpu::vector_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    omp_set_num_threads(threads_);
  }

  static Backend& backend() { return *Backend::find(DeviceType::kCpu); }

 private:
  int threads_ = omp_get_max_threads();
};

/// Passes `values` through the layer 1 · Wᵀ whose one-column weight they are.
template <class Out, class In>
std::vector<Out> pass_through(const std::vector<In>& values, DType in, DType out,
                              Activation activation = Activation::kNone) {
  const auto count = static_cast<std::int64_t>(values.size());
  float one = 0;  // room for any type
  store_float(&one, in, 0, 1.0F);
  std::vector<Out> results(count);
  const Plan plan(
      LinearArgs{.x = TensorView(&one, in, {}, {1, 1}),
                 .weight = WeightView::dense(TensorView(values.data(), in, {}, {count, 1})),
                 .out = TensorView(results.data(), out, {}, {1, count}),
                 .activation = activation,
                 .kernel = "cpu_decode"});
  std::vector<std::byte> scratch(plan.scratch_bytes());
  plan.run({scratch.data(), scratch.size()});
  return results;
}

/// Memory that ends where a page begins that may not be read.
Buffer allocate_before_a_wall(std::size_t bytes, Device /*device*/) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t room = round_up(bytes, page);
  void* start = mmap(nullptr, room + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start, room, PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  return {static_cast<std::byte*>(start) + room - bytes,
          [=](void* /*memory*/) { munmap(start, room + page); }};
}

float widened(std::uint16_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? float16_to_float(bits) : bfloat16_to_float(bits);
}

std::uint16_t narrowed(float value, DType dtype) {
  return dtype == DType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
}

bool same_value(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

/// Each activation is z times this.
double gain(Activation activation, double z) {
  if (activation == Activation::kRelu) return z < 0 ? 0 : 1;
  if (activation == Activation::kSilu) return 1 / (1 + std::exp(-z));
  if (activation == Activation::kGelu) return std::erfc(-z / std::numbers::sqrt2) / 2;
  return (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z))) / 2;
}

TEST_P(CpuTargets, ShapesBesideEveryVectorWidth) {
  Suite suite(backend());
  for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 25, 33}) {
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kFew, form);
      c.tokens = tokens;
      c.k = suite.random().pick({1, 3, 15, 16, 17, 63, 65, 257});
      c.columns = suite.random().pick({1, 3, 5, 15, 17, 47, 49, 97, 193});
      c.x_layout = c.out_layout = {suite.random().between(0, 3), suite.random().between(0, 3)};
      c.bare_inputs = suite.random().one_in(2);
      if (suite.random().one_in(3)) c.nan_token = tokens / 2;
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(CpuTargets, EveryFormatOfCodes) {
  Suite suite(backend());
  for (int round = 0; round < 6; ++round) {
    suite.vary([&](Case& c) { c.k += suite.random().between(-9, 9); }, kOtherFormats);
  }
  suite.check();
}

// AVX-512 has readers of their own for these. The longest rows have over 32 groups, and a row of
// 384 ends inside a group of 256.
TEST_P(CpuTargets, RowsOfWholeCacheLines) {
  Suite suite(backend());
  for (const int tokens : {1, 2, 3, 4, 7, 17}) {
    for (const int k : {128, 192, 384, 4352}) {
      for (const int group_size : {0, 128, 256}) {
        Case c = suite.draw(Batch::kFew, Form::kInt4);
        c.tokens = tokens;
        c.k = k;
        c.columns = suite.random().pick({1, 5, 17});
        c.group_size = group_size;
        if (group_size == 0) c.order = Order::kPlain;
        c.bare_inputs = suite.random().one_in(2);
        suite.add(c);
        if (group_size > 0) continue;
        c.format = Format::kInt8;
        suite.add(c);
      }
    }
  }
  suite.check();
}

TEST_P(CpuTargets, ReadsNothingPastTheLastCode) {
  constexpr std::int64_t kInputs = 256;
  constexpr std::int64_t kRows = 4;
  const std::vector<std::int8_t> codes(kRows * kInputs, 3);
  const std::vector<float> ones(kInputs, 1.0F);
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    const Weight weight =
        pack_quantized(TensorView(codes.data(), DType::kInt8, {}, {kRows, kInputs}),
                       TensorView(ones.data(), DType::kFloat32, {}, {kRows, 1}), std::nullopt,
                       {.format = format, .allocator = allocate_before_a_wall});
    for (const char* kernel : {"cpu_decode", "cpu_prefill"}) {
      std::vector<float> sums(kRows);
      const Plan plan(LinearArgs{.x = TensorView(ones.data(), DType::kFloat32, {}, {1, kInputs}),
                                 .weight = weight.view(),
                                 .out = TensorView(sums.data(), DType::kFloat32, {}, {1, kRows}),
                                 .kernel = kernel});
      std::vector<std::byte> scratch(plan.scratch_bytes());
      plan.run({scratch.data(), scratch.size()});
      EXPECT_EQ(sums, std::vector<float>(kRows, 3 * kInputs)) << kernel;
    }
  }
}

TEST_P(CpuTargets, Int8InputsBesideEveryStepAndBlock) {
  Suite suite(backend());
  for (const int k : {1, 15, 17, 32, 48, 63, 64, 65, 130, 1025}) {
    for (const int tokens : {1, 2, 3, 4, 5, 7, 13, 61}) {
      Case c = suite.draw(Batch::kFew, Form::kW8A8);
      c.format = Format::kInt8;
      c.group_size = 0;
      c.tokens = tokens;
      c.k = k;
      c.columns = suite.random().pick({1, 3, 5, 17, 97});
      if (suite.random().one_in(4)) c.nan_token = tokens / 2;
      suite.add(c);
    }
  }
  suite.check();
}

// More threads than a narrow layer has tiles of columns divide its tokens instead.
TEST_P(CpuTargets, SeveralBlocksOnAnyNumberOfThreads) {
  for (const int threads : {1, 3}) {
    omp_set_num_threads(threads);
    Suite suite(backend());
    for (const Form form : kForms) {
      for (const int tokens : {40, 300}) {
        Case c = suite.draw(Batch::kLarge, form);
        c.tokens = tokens;
        c.k = tokens == 40 ? 2100 : 300;
        c.columns = 20;
        suite.add(c);
      }
    }
    suite.check();
  }
}

TEST_P(CpuTargets, AWeightStoredByColumnsIsNotCopied) {
  omp_set_num_threads(3);
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const auto [m, k, n] : {std::array{1, 1, 8},
                                 {1, 259, 301},
                                 {6, 9, 17},
                                 {7, 65, 63},
                                 {17, 130, 129},
                                 {259, 7, 70}}) {
      const IntegerMatrix a(backend(), dtype, m, k, {3, 1});
      const IntegerMatrix b(backend(), dtype, k, n, {1, 3});
      const IntegerMatrix out(backend(), DType::kFloat32, m, n, {2, 1});
      const MatmulArgs args{.a = a.batches(1), .b = b.batches(1), .out = out.batches(1)};
      EXPECT_LT(scratch_bytes(args), 4U * m * k + 2048);  // a in fp32, and alignment
      const GuardedScratch scratch(backend(), scratch_bytes(args));
      matmul(args, scratch.get());

      Matrix expected = out.values;
      for (int row = 0; row < m; ++row) {
        for (int column = 0; column < n; ++column) {
          float sum = 0;
          for (int i = 0; i < k; ++i) sum += a.values[row][i] * b.values[i][column];
          expected[row][column] = sum;
        }
      }
      EXPECT_TRUE(out.now_holds(expected)) << m << " x " << k << " x " << n;
    }
  }
}

TEST_P(CpuTargets, ReadsEverySixteenBitValue) {
  std::vector<std::uint16_t> patterns(1 << 16);
  for (std::size_t bits = 0; bits < patterns.size(); ++bits) patterns[bits] = bits;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const std::vector<float> read = pass_through<float>(patterns, dtype, DType::kFloat32);
    for (const std::uint16_t bits : patterns) {
      ASSERT_TRUE(same_value(read[bits], widened(bits, dtype))) << std::hex << bits;
    }
  }
}

TEST_P(CpuTargets, RoundsToNearestEven) {
  // Every tie of both types has twelve low zeros. Take each such float and its two neighbours.
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1U << 20U; ++high) {
    for (const std::uint32_t step : {~0U, 0U, 1U}) {
      values.push_back(std::bit_cast<float>((high << 12U) + step));
    }
  }
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const auto rounded = pass_through<std::uint16_t>(values, DType::kFloat32, dtype);
    for (std::size_t index = 0; index < values.size(); ++index) {
      const std::uint16_t expected = narrowed(values[index], dtype);
      if (same_value(widened(rounded[index], dtype), widened(expected, dtype))) continue;
      FAIL() << std::hexfloat << values[index] << " became " << std::hex << rounded[index];
    }
  }
}

TEST_P(CpuTargets, ActivationsAreWithinTwoUlpsOfTheirArgument) {
  std::vector<float> arguments{NAN, INFINITY};
  for (int step = -120 * 64; step <= 120 * 64; ++step) arguments.push_back(step / 64.1F);
  for (int exponent = -100; exponent < 128; ++exponent) {
    for (const float sign : {-1.0F, 1.0F}) arguments.push_back(std::ldexp(sign * 1.7F, exponent));
  }
  for (const Activation activation :
       {Activation::kRelu, Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
    const auto results =
        pass_through<float>(arguments, DType::kFloat32, DType::kFloat32, activation);
    EXPECT_TRUE(std::isnan(results[0]));
    EXPECT_EQ(results[1], INFINITY);
    for (std::size_t index = 2; index < arguments.size(); ++index) {
      const double z = arguments[index];
      ASSERT_NEAR(results[index], z * gain(activation, z), 2 * 0x1p-23 * std::fabs(z))
          << "activation " << static_cast<int>(activation) << " of " << z;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuTargets, testing::ValuesIn(runnable_targets()),
                         [](const auto& info) { return std::string(hwy::TargetName(info.param)); });

}  // namespace
}  // namespace linfuse::test
