// The planner's rules, for devices that this machine need not have.
#include "dispatch/planner.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "core/describe.h"
#include "cuda/decode/sizes.h"
#include "dispatch/kernel_list.h"
#include "dispatch/recent_choices.h"
#include "linfuse/info.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

constexpr DeviceInfo kLaptop{DeviceType::kCpu, 4};
constexpr std::array kDevices{
    kLaptop, DeviceInfo{DeviceType::kCpu, 96}, DeviceInfo{DeviceType::kCuda, 132, 90, 232448},
    DeviceInfo{DeviceType::kCuda, 108, 80, 166912}, DeviceInfo{DeviceType::kCuda, 58, 89, 101376}};

/// Planning reads no tensor, so these addresses are never touched.
TensorView imaginary(std::uintptr_t number, DType dtype, Device device,
                     std::initializer_list<std::int64_t> sizes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<const void*>(number << 40U), dtype, device, sizes};
}

Problem problem_of(DeviceType type, DType dtype, int tokens, int k, int n, bool adapted) {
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
      EXPECT_EQ(offer.refusal == nullptr && offer.deferral == nullptr, kernel == choice.kernel);
      if (kernel == choice.kernel) break;
    }
  });
}

TEST(Planner, ExplainsEveryOtherKernel) {
  for_each_problem([](const Problem& problem, const DeviceInfo& device) {
    const Choice choice = choose(kCheckLinear, problem, device);
    const Explanation explanation = explain(kCheckLinear, problem, device);
    EXPECT_EQ(explanation.kernel, choice.kernel->name);
    EXPECT_EQ(explanation.scratch_bytes, choice.scratch_bytes);
    std::set<std::string> names{explanation.kernel};
    for (const auto& [name, reason] : explanation.rejected) {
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

TEST(RecentChoices, AreReusedOnlyWhereNothingButAddressesChanged) {
  RecentChoices recent;
  std::size_t searches = 0;
  const auto number_of = [&](const Problem& problem, const DeviceInfo& device = kDevices[2]) {
    return recent.get(problem, device, [&] { return Choice{.scratch_bytes = ++searches}; })
        .scratch_bytes;
  };
  const auto layer = [](int x_offset = 0) {
    Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 8, 64, 64, true);
    problem.x.data = problem.x.row(0) + x_offset;
    return problem;
  };
  EXPECT_EQ(number_of(layer()), 1U);
  EXPECT_EQ(number_of(layer(), kDevices[3]), 2U);
  EXPECT_EQ(number_of(layer(2)), 3U);
  Problem other = layer();
  other.adapters.max_rank = 8;
  EXPECT_EQ(number_of(other), 4U);
  other.residual = other.out;
  EXPECT_EQ(number_of(other), 5U);
  other.residual = other.x;
  EXPECT_EQ(number_of(other), 6U);
  other.residual.data = nullptr;
  EXPECT_EQ(number_of(other), 7U);
#if __has_builtin(__builtin_clear_padding)
  EXPECT_EQ(number_of(layer(4096)), 1U);
  EXPECT_EQ(number_of(layer(4096 + 2)), 3U);
#endif
}

#ifdef LINFUSE_WITH_CUDA

constexpr std::array kGpus{kDevices[2], kDevices[3], kDevices[4]};

void expect_a_decode_kernel_whose_ring_fits(const Problem& problem, const DeviceInfo& gpu) {
  SCOPED_TRACE(concat("sm_", gpu.capability, ' ', problem.tokens, 'x', problem.k, 'x', problem.n));
  const auto [kernel, tiling, scratch_bytes] = choose(kCheckLinear, problem, gpu);
  if (kernel->name == "cuda_wgmma" && problem.tokens > 8) return;
  ASSERT_TRUE(kernel->name.starts_with("cuda_decode")) << kernel->name;
  const auto geometry = kernel->name.ends_with("wide")
                            ? cuda::decode::kWide
                            : cuda::decode::deep(problem.tokens, tiling.tile_rows);
  const auto shared = cuda::decode::plan_shared(problem, gpu, geometry, tiling);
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

TEST(CudaPlanner, OneTokenWithoutAdaptersIsOneLaunchWithNoScratch) {
  const Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 1, 4096, 4096, false);
  EXPECT_EQ(choose(kCheckLinear, problem, kGpus[0]).scratch_bytes, 0U);
}

TEST(CudaPlanner, ANarrowLayerSplitsKToFillTheCard) {
  const Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, 16, 65536, 128, false);
  for (const DeviceInfo& gpu : kGpus)
    EXPECT_GT(choose(kCheckLinear, problem, gpu).tiling.k_splits, 1);
}

TEST(CudaPlanner, OlderCardsAndFloat32GoToCublasLt) {
  const auto kernel_for = [](DType dtype, int tokens, const DeviceInfo& gpu) {
    return choose(kCheckLinear, problem_of(gpu.type, dtype, tokens, 4096, 4096, true), gpu)
        .kernel->name;
  };
  EXPECT_EQ(kernel_for(DType::kBFloat16, 33, kGpus[1]), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat16, 4096, kGpus[2]), "cuda_cublaslt");
  EXPECT_EQ(kernel_for(DType::kFloat32, 1, kGpus[0]), "cuda_cublaslt");
}

#endif

}  // namespace
}  // namespace linfuse::test
