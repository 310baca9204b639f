// matmul's plans, and its kernels' use of memory. tests/python covers the dtypes and broadcasting.
#include <array>

#include "dispatch/kernel_list.h"
#include "dispatch/planner.h"
#include "ops/describe.h"
#include "support/device_test.h"
#include "support/integer_matrix.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

using Matmul = DeviceTest;

/// Returns whether the kernel took the call.
bool check_kernel(Backend& backend, std::string_view kernel, DType dtype, int batches, int m,
                  Layout layout) {
  constexpr int kK = 80;
  constexpr int kN = 40;
  const IntegerMatrix a(backend, dtype, std::int64_t{batches} * m, kK, layout);
  const IntegerMatrix b(backend, dtype, std::int64_t{batches} * kN, kK, layout);
  const IntegerMatrix bias(backend, DType::kFloat32, 1, kN);
  const IntegerMatrix out(backend, DType::kFloat16, std::int64_t{batches} * m, kN, layout);
  const MatmulArgs args{.a = a.batches(batches),
                        .b = transposed(b.batches(batches)),
                        .out = out.batches(batches),
                        .bias = bias.memory.vector(),
                        .activation = Activation::kRelu,
                        .kernel = kernel};
  if (refusal_of([&] { scratch_bytes(args); }).find("cannot run") != std::string::npos)
    return false;
  const GuardedScratch scratch(backend, scratch_bytes(args));
  backend.capture([&] { matmul(args, scratch.get(), backend.stream()); })();

  Matrix expected = out.values;
  for (int row = 0; row < batches * m; ++row) {
    for (int column = 0; column < kN; ++column) {
      const float sum = dot(a.values[row], b.values[row / m * kN + column], kK);
      expected[row][column] = std::max(sum + bias.values[0][column], 0.0F);
    }
  }
  EXPECT_TRUE(out.now_holds(expected)) << kernel << " on " << batches << " x " << m;
  EXPECT_TRUE(scratch.guards_intact()) << kernel;
  return true;
}

TEST_P(Matmul, EveryKernelStaysInsideItsTensors) {
  for (const MatmulKernel* kernel : kernel_list<MatmulProblem>()) {
    if (kernel->device != GetParam()) continue;
    int ran = 0;
    for (const auto [batches, m] : {std::array{1, 5}, {1, 70}, {3, 33}}) {
      for (const auto& [dtype, layout] : {std::pair{DType::kBFloat16, Layout{}},
                                          {DType::kBFloat16, Layout{3, 1}},
                                          {DType::kInt8, Layout{}},
                                          {DType::kInt8, Layout{16, 32}},
                                          {DType::kInt8, Layout{6, 2}}}) {
        ran += check_kernel(backend(), kernel->name, dtype, batches, m, layout) ? 1 : 0;
      }
    }
    EXPECT_GT(ran, 0) << kernel->name;
  }
}

LINFUSE_ON_EACH_DEVICE(Matmul);

/// A view of memory that planning never reads.
TensorView unread(int place, DType dtype, Device device,
                  std::initializer_list<std::int64_t> sizes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(static_cast<std::uintptr_t>(place) << 32U), dtype, device, sizes};
}

MatmulArgs product_of(DType in, DType out, Device device, std::int64_t k) {
  return {.a = unread(1, in, device, {5, 3, 32, k}),
          .b = transposed(unread(2, in, device, {64, k})),
          .out = unread(3, out, device, {5, 3, 32, 64})};
}

TEST(MatmulPlanner, ABatchThatSharesBIsOneLayer) {
  const MatmulArgs args = product_of(DType::kFloat16, DType::kFloat16, {}, 128);
  EXPECT_EQ(describe(args).m(), 5 * 3 * 32);
  EXPECT_EQ(explain(args).kernel, "cpu_layer");
  EXPECT_TRUE(explain(args).tiling.starts_with("layer=cpu_prefill ")) << explain(args).tiling;
  EXPECT_TRUE(refusal_of([&] { matmul(args, {}); }).starts_with("matmul: scratch has 0 bytes"));
}

#ifdef LINFUSE_WITH_CUDA

TEST(MatmulPlanner, OnlyWhatCublasLtWouldRefuseIsCopied) {
  constexpr std::size_t kWorkspace = (32U << 20U) + 256;
  const auto copied_bytes = [](DType in, DType out, std::int64_t k) {
    const MatmulProblem problem = describe(product_of(in, out, {DeviceType::kCuda, 0}, k));
    const DeviceInfo h100{DeviceType::kCuda, 132, 90, 232448};
    return choose(kCheckMatmul, problem, h100, "cuda_cublaslt").scratch_bytes - kWorkspace;
  };
  EXPECT_EQ(copied_bytes(DType::kInt8, DType::kInt32, 128), 0U);
  EXPECT_EQ(copied_bytes(DType::kFloat8E4M3, DType::kBFloat16, 128), 0U);
  EXPECT_EQ(copied_bytes(DType::kInt8, DType::kInt32, 127), (480U + 64) * 128);
  EXPECT_EQ(copied_bytes(DType::kInt8, DType::kFloat16, 128), 480U * 64 * 4);
}

#ifdef LINFUSE_WITH_SM90

TEST(MatmulPlanner, Fp8GoesToCublasLtWhereItsTilesFillTheCard) {
  const auto kernel_for = [](DType in, std::int64_t tokens, std::int64_t k = 4096,
                             bool fast_accum = false) {
    const Device gpu{DeviceType::kCuda, 0};
    const MatmulArgs args{.a = unread(1, in, gpu, {tokens, k}),
                          .b = transposed(unread(2, in, gpu, {4096, k})),
                          .out = unread(3, DType::kBFloat16, gpu, {tokens, 4096}),
                          .scale_a = unread(4, DType::kFloat32, gpu, {tokens, 1}),
                          .scale_b = unread(5, DType::kFloat32, gpu, {1, 4096}),
                          .fast_accum = fast_accum};
    return choose(kCheckMatmul, describe(args), {DeviceType::kCuda, 132, 90, 232448}).kernel->name;
  };
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 1), "cuda_scaled_layer");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 128), "cuda_scaled_layer");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 512), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 513), "cuda_scaled_layer");
  EXPECT_EQ(kernel_for(DType::kInt8, 512), "cuda_scaled_layer");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 512, 4096, true), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 512, 8192, false), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat8E4M3, 512, 8192, true), "cuda_scaled_layer");
}

#endif

#endif

}  // namespace
}  // namespace linfuse::test
