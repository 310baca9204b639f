// The planner's rules, for devices that this machine need not have.
#include "dispatch/planner.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "cuda/stream/sizes.h"
#include "dispatch/kernel_list.h"
#include "dispatch/policy.h"
#include "linfuse/info.h"
#include "ops/describe.h"
#include "support/imaginary.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

std::string prefix_of(DeviceType type) { return type == DeviceType::kCpu ? "cpu_" : "cuda_"; }

const Kernel* last_kernel_of(DeviceType type) {
  const Kernel* last = nullptr;
  for (const Kernel* kernel : kernel_list()) last = kernel->device == type ? kernel : last;
  return last;
}

void for_each_problem(const std::function<void(const Problem&, const DeviceInfo&)>& visit) {
  for (const DeviceInfo& device : kDevices) {
    if (last_kernel_of(device.type) == nullptr) continue;
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (const int tokens : {0, 1, 8, 32, 33, 512, 655360}) {
        for (const auto [k, n] : {std::array{7, 7}, {4096, 28672}, {14336, 4096}, {768, 50257}}) {
          SCOPED_TRACE(
              concat(device.processors, " processors, ", dtype, ' ', tokens, 'x', k, 'x', n));
          visit(problem_of(device.type, dtype, tokens, k, n, false), device);
          visit(problem_of(device.type, dtype, tokens, k, n, true), device);
        }
      }
    }
  }
}

TEST(KernelList, NamesAreUniqueAndTellTheDevice) {
  const std::vector<std::string_view> names = kernel_names();
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), kernel_list().size());
  for (const Kernel* kernel : kernel_list()) {
    EXPECT_TRUE(kernel->name.starts_with(prefix_of(kernel->device))) << kernel->name;
    EXPECT_EQ(last_kernel_of(kernel->device)->name, prefix_of(kernel->device) + "reference");
  }
}

TEST(Planner, ChoosesTheFirstKernelWithNoObjection) {
  for_each_problem([](const Problem& problem, const DeviceInfo& device) {
    const Choice choice = choose(kCheckLinear, problem, device);
    EXPECT_EQ(choice.kernel->device, device.type);
    if (problem.tokens == 0) return;
    for (const Kernel* kernel : kernel_list()) {
      if (kernel->device != device.type) continue;
      const Offer offer = kernel->offer(problem, device);
      EXPECT_EQ(offer.refusal == nullptr && deferral(*kernel, offer, problem, device) == nullptr,
                kernel == choice.kernel);
      if (kernel == choice.kernel) break;
    }
  });
}

TEST(Planner, ExplainsEveryOtherKernel) {
  for_each_problem([](const Problem& problem, const DeviceInfo& device) {
    const Choice choice = choose(kCheckLinear, problem, device);
    std::set<std::string> names{std::string(choice.kernel->name)};
    for (const auto& [name, reason] : rejections(problem, device, *choice.kernel)) {
      if (!reason.empty()) names.insert(name);
    }
    EXPECT_EQ(names.size(), kernel_list().size());
  });
}

TEST(Planner, AForcedKernelRunsUnlessItRefuses) {
  for_each_problem([](const Problem& problem, const DeviceInfo& device) {
    for (const Kernel* kernel : kernel_list()) {
      if (kernel->device != device.type || problem.tokens == 0) continue;
      const auto force = [&] { return choose(kCheckLinear, problem, device, kernel->name).kernel; };
      const char* reason = kernel->offer(problem, device).refusal;
      if (reason == nullptr) {
        EXPECT_EQ(force(), kernel);
        continue;
      }
      EXPECT_NE(kernel, last_kernel_of(device.type));
      EXPECT_EQ(refusal_of(force),
                concat("linear: kernel '", kernel->name, "' cannot run this call: ", reason));
    }
  });
}

TEST(Planner, RefusesAnUnknownKernelAndOneOfAnotherDevice) {
  const Problem on_cpu = problem_of(DeviceType::kCpu, DType::kFloat32, 1, 8, 8, false);
  const std::string unknown = refusal_of([&] { choose(kCheckLinear, on_cpu, kLaptop, "fast"); });
  EXPECT_TRUE(unknown.starts_with("linear: kernel is 'fast', expected one of ")) << unknown;
  for (const std::string_view name : kernel_names())
    EXPECT_NE(unknown.find(name), std::string::npos);

  const Problem on_gpu = problem_of(DeviceType::kCuda, DType::kFloat32, 1, 8, 8, false);
  EXPECT_EQ(refusal_of([&] { choose(kCheckLinear, on_gpu, kDevices[2], "cpu_reference"); }),
            "linear: kernel 'cpu_reference' cannot run this call: runs on the CPU");
}

#ifdef LINFUSE_WITH_CUDA

constexpr std::array kGpus{kDevices[2], kDevices[3], kDevices[4]};

void expect_a_decode_kernel_whose_ring_fits(const Problem& problem, const DeviceInfo& gpu) {
  SCOPED_TRACE(concat("sm_", gpu.capability, ' ', problem.tokens, 'x', problem.k, 'x', problem.n));
  const auto [kernel, tiling, scratch_bytes] = choose(kCheckLinear, problem, gpu);
  if (kernel->name == "cuda_wgmma" && problem.tokens > 8) return;
  ASSERT_TRUE(kernel->name.starts_with("cuda_decode")) << kernel->name;
  const auto geometry = kernel->name.ends_with("wide")
                            ? cuda::stream::kWide
                            : cuda::stream::deep(problem.tokens, tiling.tile_rows);
  const auto shared = cuda::stream::plan_shared(problem, gpu, geometry, tiling);
  EXPECT_LE(tiling.tile_rows, geometry.rows());
  EXPECT_GE(shared.stages, 2);
  EXPECT_LE(shared.bytes(), gpu.max_shared_bytes);
}

TEST(CudaPlanner, DecodeSizesGetADecodeKernelWhoseRingFits) {
  for (const DeviceInfo& gpu : kGpus) {
    for (const int tokens : {1, 8, 9, 16, 17, 31, 32}) {
      for (const auto [k, n] : {std::array{8, 1}, {576, 960}, {4096, 28672}, {14336, 4096}}) {
        for (const bool adapted : {false, true}) {
          Problem problem = problem_of(gpu.type, DType::kFloat16, tokens, k, n, adapted);
          for (const Format format : {Format::kDense, Format::kInt8, Format::kInt4}) {
            problem.weight.format = format;
            expect_a_decode_kernel_whose_ring_fits(problem, gpu);
          }
          problem.weight.group_size = 32;
          problem.weight.scales = {nullptr, 512, DType::kFloat32};
          problem.weight.zeros = {problem.out.data, 512, DType::kBFloat16};
          expect_a_decode_kernel_whose_ring_fits(problem, gpu);
        }
      }
    }
  }
}

TEST(CudaPlanner, AChoiceForAlignedRowsIsNotReusedForOthers) {
  Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 1, 4096, 4096, false);
  for (const bool aligned : {true, false, true, false}) {
    EXPECT_EQ(choose(kCheckLinear, problem, kGpus[0]).kernel->name,
              aligned ? "cuda_decode_deep" : "cuda_cublaslt");
    problem.weight.parts[0].data += aligned ? 2 : 254;
  }
}

TEST(CudaPlanner, TheCublasLtRouteBoundsItsScratch) {
  for (const int n : {10, 128256}) {
    Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 655360, 16, n, true);
    problem.adapters.max_rank = kMaxRank;
    EXPECT_LT(choose(kCheckLinear, problem, kGpus[0], "cuda_cublaslt").scratch_bytes, 300U << 20U);
  }
}

TEST(CudaPlanner, TheCublasLtRouteDequantisesALargeWeightInPanels) {
  Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 8, 8192, 128256, false);
  problem.weight.format = Format::kInt8;
  EXPECT_LT(choose(kCheckLinear, problem, kGpus[0], "cuda_cublaslt").scratch_bytes, 170U << 20U);
}

TEST(CudaPlanner, ALongPromptStaysOnMmaWhereCublasLtWouldNeedReferenceCode) {
  const auto kernel_for = [](bool adapted, const auto& change) {
    Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 2048, 4096, 4096, adapted);
    change(problem);
    return choose(kCheckLinear, problem, kGpus[1]).kernel->name;
  };
  for (const bool adapted : {false, true}) {
    EXPECT_EQ(kernel_for(adapted, [](Problem&) {}), "cuda_cublaslt");
    EXPECT_EQ(kernel_for(adapted, [](Problem& p) { p.x.stride = 0; }), "cuda_mma");
  }
  EXPECT_EQ(kernel_for(true, [](Problem& p) { p.adapters.slices = 7; }), "cuda_mma");
}

#ifdef LINFUSE_WITH_SM90
// Three schedules nearly tie in the model, but on an H100 the one that waits is 13% slower.
TEST(CudaPlanner, ALongDenseLayerAt512TokensDoesNotWaitForItsShrink) {
  const Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 512, 14336, 4096, true);
  EXPECT_NE(choose(kCheckLinear, problem, kGpus[0]).tiling.shrink.value(), ShrinkPlace::kBefore);
}

TEST(CudaPlanner, ExpertsWithManyTokensGoToWgmmaUnlessInvariant) {
  const auto kernel_for = [](int tokens, bool invariant, const DeviceInfo& gpu) {
    const auto tensor = [](int number, std::initializer_list<std::int64_t> sizes,
                           DType dtype = DType::kBFloat16) {
      return imaginary(number, dtype, {DeviceType::kCuda}, sizes);
    };
    const MoeArgs args{.x = tensor(1, {tokens, 2048}),
                       .gate_up = {WeightView::dense(tensor(2, {128, 768, 2048}))},
                       .down = {WeightView::dense(tensor(3, {128, 2048, 768}))},
                       .expert_ids = tensor(4, {tokens, 8}, DType::kInt32),
                       .expert_weights = tensor(5, {tokens, 8}),
                       .out = tensor(6, {tokens, 2048}),
                       .batch_invariant = invariant};
    return choose(kCheckMoe, describe(args), gpu).kernel->name;
  };
  EXPECT_EQ(kernel_for(32, false, kGpus[0]), "cuda_mma");
  EXPECT_EQ(kernel_for(4096, false, kGpus[0]), "cuda_wgmma");
  EXPECT_EQ(kernel_for(4096, true, kGpus[0]), "cuda_mma");
  EXPECT_EQ(kernel_for(4096, false, kGpus[1]), "cuda_mma");
}
#endif

TEST(CudaPlanner, TheMostScratchCoversEverySmallerCall) {
  bool falls = false;
  for (const DeviceInfo& gpu : kGpus) {
    for (const bool has_base : {true, false}) {
      const auto problem = [&](int tokens) {
        Problem call = problem_of(gpu.type, DType::kBFloat16, tokens, 4096, 6144, true);
        if (!has_base) call.weight = {};
        return call;
      };
      std::size_t most = 0;
      for (int tokens = 1; tokens <= 260; ++tokens) {
        const std::size_t bytes = choose(kCheckLinear, problem(tokens), gpu).scratch_bytes;
        falls |= bytes < most;
        most = std::max(most, bytes);
        if (tokens % 32 != 1) continue;
        EXPECT_EQ(max_scratch_bytes(kCheckLinear, problem(tokens), gpu), most) << tokens;
      }
    }
  }
  EXPECT_TRUE(falls);
}

TEST(CudaPlanner, OneTokenWithoutAdaptersIsOneLaunchWithNoScratch) {
  const Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 1, 4096, 4096, false);
  EXPECT_EQ(choose(kCheckLinear, problem, kGpus[0]).scratch_bytes, 0U);
}

TEST(CudaPlanner, ANarrowLayerSplitsKToFillTheCard) {
  const Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 16, 65536, 128, false);
  for (const DeviceInfo& gpu : kGpus)
    EXPECT_GT(choose(kCheckLinear, problem, gpu).tiling.k_splits, 1);
}

TEST(CudaPlanner, OlderCardsGoToMmaAndLongPromptsAndFloat32ToCublasLt) {
  const auto kernel_for = [](DType dtype, int tokens, const DeviceInfo& gpu) {
    return choose(kCheckLinear, problem_of(gpu.type, dtype, tokens, 4096, 4096, true), gpu)
        .kernel->name;
  };
  EXPECT_EQ(kernel_for(DType::kBFloat16, 33, kGpus[1]), "cuda_mma");
  EXPECT_EQ(kernel_for(DType::kFloat16, 1000, kGpus[2]), "cuda_mma");
  EXPECT_EQ(kernel_for(DType::kFloat16, 4096, kGpus[2]), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat32, 1, kGpus[0]), "cuda_cublaslt");
}

#endif

}  // namespace
}  // namespace linfuse::test
