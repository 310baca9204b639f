// The wgmma kernel's plans, and every tiling of it, as the planner picks only a few on small cases.
#ifdef LINFUSE_WITH_SM90

#include <array>
#include <future>
#include <set>

#include "cuda/common/kernels.h"
#include "cuda/sm90/cost.h"
#include "cuda/sm90/run.h"
#include "dispatch/planner.h"
#include "ops/describe.h"
#include "support/device_test.h"
#include "support/forced_tiling.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

namespace sm90 = cuda::sm90;

constexpr DeviceInfo kH100{DeviceType::kCuda, 132, 90, 232448};
constexpr auto kGates = {Gate::kNone, Gate::kStacked, Gate::kInterleaved};

Problem layer_of(Format format, int tokens, int k, int n) {
  return {.device = {DeviceType::kCuda, 0},
          .tokens = tokens,
          .k = k,
          .n = n,
          .x = {nullptr, k, DType::kBFloat16},
          .weight = {.format = format,
                     .part_count = 1,
                     .parts = {{nullptr,
                                format == Format::kDense  ? 2 * k
                                : format == Format::kInt4 ? k / 2
                                                          : k,
                                n}}},
          .out = {nullptr, n, DType::kBFloat16}};
}

TEST(WgmmaPlanner, Int8NeedsNoScratchAndEveryRingFits) {
  for (const int tokens : {33, 64, 65, 129, 257, 1025, 4096, 655360}) {
    for (const int n : {8, 1024, 6144, 28672, 50257}) {
      const Problem problem = layer_of(Format::kInt8, tokens, 4096, n);
      const Choice choice = choose(kCheckLinear, problem, kH100);
      ASSERT_EQ(choice.kernel, &cuda::kWgmma);
      EXPECT_EQ(choice.scratch_bytes, 0U);
      const sm90::Schedule schedule(problem, kH100, choice.tiling);
      EXPECT_GE(schedule.stages, sm90::kMinStages);
      EXPECT_LE(schedule.geometry.shared_bytes(schedule.stages), kH100.max_shared_bytes);
      EXPECT_EQ(choice.tiling.workers % schedule.geometry.blocks(), 0);
    }
  }
}

TEST(WgmmaPlanner, GroupsAndW8A8NeedNoCopyOfTheWeights) {
  for (const int tokens : {33, 200, 4096}) {
    Problem int4 = layer_of(Format::kInt4, tokens, 4096, 6144);
    int4.weight.group_size = 128;
    int4.weight.scales = {nullptr, 32, DType::kBFloat16};
    EXPECT_EQ(choose(kCheckLinear, int4, kH100).kernel, &cuda::kWgmma);
    EXPECT_EQ(choose(kCheckLinear, int4, kH100).scratch_bytes, 0U);

    Problem fp8 = layer_of(Format::kFp8, tokens, 4096, 6144);
    fp8.weight.quantizes_inputs = true;
    const Choice choice = choose(kCheckLinear, fp8, kH100);
    EXPECT_EQ(choice.kernel, &cuda::kWgmma);
    EXPECT_LT(choice.scratch_bytes, tokens * (4096U + 4) + 1024);
  }
}

TEST(WgmmaPlanner, Fp8InputsWithAGateNeedTheWideKernelsRegisters) {
  Problem problem = layer_of(Format::kFp8, 128, 4096, 16384);
  problem.weight.quantizes_inputs = true;
  EXPECT_FALSE(sm90::Schedule(problem, kH100, {128, 128, 1}).geometry.wide);
  problem.gate = Gate::kStacked;
  EXPECT_TRUE(sm90::Schedule(problem, kH100, {128, 128, 1}).geometry.wide);
  EXPECT_FALSE(sm90::Schedule(problem, kH100, {128, 192, 1}).feasible());
}

TEST(WgmmaPlanner, TakesEveryBatchInvariantCallAndNeverSplitsK) {
  for (const int tokens : {1, 16, 33, 512}) {
    Problem problem = layer_of(Format::kDense, tokens, 8192, 2048);
    problem.batch_invariant = true;
    const Choice choice = choose(kCheckLinear, problem, kH100);
    EXPECT_EQ(choice.kernel, &cuda::kWgmma);
    EXPECT_EQ(choice.tiling.k_splits, 1);
  }
}

TEST(WgmmaPlanner, TakesADenseProductOnlyWithSomethingToFuse) {
  Problem problem = layer_of(Format::kDense, 512, 4096, 4096);
  EXPECT_EQ(choose(kCheckLinear, problem, kH100).kernel, &cuda::kCublasLt);
  problem.activation = Activation::kSilu;
  EXPECT_EQ(choose(kCheckLinear, problem, kH100).kernel, &cuda::kWgmma);
}

TEST(WgmmaPlanner, TakesOverFromTheDecodeKernelsLaterWithAdapters) {
  const auto kernel_for = [](Format format, int tokens, bool adapted) {
    Problem problem = layer_of(format, tokens, 2048, 4096);
    if (adapted) problem.adapters = {.table = &problem, .slices = 1, .slots = 8, .max_rank = 16};
    return choose(kCheckLinear, problem, kH100).kernel;
  };
  for (const Format format : {Format::kDense, Format::kInt8, Format::kInt4}) {
    EXPECT_EQ(kernel_for(format, 16, false), &cuda::kDecodeDeep);
    EXPECT_EQ(kernel_for(format, 17, false), &cuda::kWgmma);
    EXPECT_EQ(kernel_for(format, 32, false), &cuda::kWgmma);
    EXPECT_EQ(kernel_for(format, 32, true), &cuda::kDecodeWide);
    EXPECT_EQ(kernel_for(format, 33, true), &cuda::kWgmma);
  }
}

Problem adapted(Problem problem) {
  problem.adapters = {.table = &kH100, .slices = 1, .slots = 32, .max_rank = 16};
  return problem;
}

TEST(WgmmaPlanner, TakesOverSoonerOnLargeLayersWithAdapters) {
  const auto kernel_for = [](int tokens, int k, int n) {
    return choose(kCheckLinear, adapted(layer_of(Format::kInt8, tokens, k, n)), kH100).kernel;
  };
  EXPECT_NE(kernel_for(8, 4096, 65536), &cuda::kWgmma);
  EXPECT_EQ(kernel_for(9, 4096, 65536), &cuda::kWgmma);
  EXPECT_NE(kernel_for(16, 14336, 4096), &cuda::kWgmma);
  EXPECT_EQ(kernel_for(17, 14336, 4096), &cuda::kWgmma);
}

TEST(WgmmaPlanner, TheShrinkRunsWhereItHoldsUpTheProductLeast) {
  const auto place_for = [](int tokens, int n, const Tiling& tiling) {
    const Problem problem = adapted(layer_of(Format::kInt8, tokens, 4096, n));
    return sm90::estimate(problem, kH100, tiling).schedule.shrink.place;
  };
  EXPECT_EQ(place_for(128, 4096, {128, 64, 2}), ShrinkPlace::kBeside);
  EXPECT_EQ(place_for(256, 6144, {128, 128, 1}), ShrinkPlace::kApart);
  EXPECT_EQ(place_for(4096, 4096, {256, 128, 1}), ShrinkPlace::kBefore);
}

TEST(WgmmaPlanner, TheTextOfATilingIsWhole) {
  const auto text_for = [](int tokens) {
    return tiling_text(
        choose(kCheckLinear, adapted(layer_of(Format::kInt8, tokens, 4096, 4096)), kH100).tiling);
  };
  EXPECT_TRUE(text_for(128).ends_with(" shrink=beside")) << text_for(128);
  EXPECT_TRUE(text_for(4096).ends_with(" multicast=x shrink=before")) << text_for(4096);
  EXPECT_NE(text_for(128).find(" stages="), std::string::npos);
}

TEST(WgmmaPlanner, OnlyWeightsToConvertGetAFourthWarpgroup) {
  const auto rows_for = [](Format format) {
    return choose(kCheckLinear, adapted(layer_of(format, 64, 4096, 28672)), kH100).tiling.tile_rows;
  };
  EXPECT_EQ(rows_for(Format::kInt4), 4 * sm90::kWarpgroupRows);
  EXPECT_LT(rows_for(Format::kDense), 4 * sm90::kWarpgroupRows);
}

TEST(WgmmaPlanner, AWideLayerDecodesWithTwoBlocksAProcessorUnlessItHasAdapters) {
  const Problem problem = layer_of(Format::kInt4, 1, 4096, 28672);
  EXPECT_EQ(choose(kCheckLinear, problem, kH100).tiling.workers, 2 * kH100.processors);
  EXPECT_EQ(choose(kCheckLinear, adapted(problem), kH100).tiling.workers, kH100.processors);
}

TEST(WgmmaPlanner, ASecondBlockNeverLeavesARingOneStage) {
  Problem problem = layer_of(Format::kInt4, 16, 4096, 28672);
  problem.weight.group_size = 32;
  alignas(16) std::byte table{};
  problem.weight.scales = {&table, 128, DType::kFloat32};
  problem.weight.zeros = {&table, 128, DType::kBFloat16};
  EXPECT_EQ(cuda::kDecodeDeep.offer(problem, kH100).tiling.workers, kH100.processors);
}

TEST(WgmmaPlanner, ANarrowDeepLayerSplitsKManyWays) {
  for (const Format format : {Format::kDense, Format::kInt8}) {
    const Choice choice = choose(kCheckLinear, layer_of(format, 33, 8192, 2048), kH100);
    EXPECT_EQ(choice.kernel, &cuda::kWgmma);
    EXPECT_GT(choice.tiling.k_splits, 2);
  }
}

TEST(WgmmaPlanner, AddLoraIsSegmentedWhereTheDecodeKernelStops) {
  const auto kernel_for = [](int tokens, int slices) {
    Problem problem = layer_of(Format::kDense, tokens, 4096, 4096);
    problem.weight = {};
    problem.adapters = {.table = &problem, .slices = slices, .slots = 8, .max_rank = 16};
    return choose(kCheckAddLora, problem, kH100).kernel;
  };
  EXPECT_EQ(kernel_for(32, 3), &cuda::kLora);
  EXPECT_EQ(kernel_for(33, 3), &cuda::kSegmentedLora);
  EXPECT_EQ(kernel_for(32, 8), &cuda::kSegmentedLora);
}

Problem fp8_in_groups(bool has_block_scales, Gate gate, int n) {
  Problem problem = layer_of(Format::kFp8, 4096, 4096, n);
  problem.gate = gate;
  problem.weight.quantizes_inputs = true;
  problem.weight.group_size = kInputGroup;
  problem.weight.scales = {nullptr, 32, DType::kFloat32};
  problem.weight.has_block_scales = has_block_scales;
  return problem;
}

TEST(WgmmaPlanner, TheWideKernelNeedsBothWarpgroups) {
  const Problem problem = fp8_in_groups(true, Gate::kStacked, 4096);
  EXPECT_TRUE(sm90::Schedule(problem, kH100, {128, 128, 1}).feasible());
  EXPECT_FALSE(sm90::Schedule(problem, kH100, {128, 64, 1}).feasible());
}

TEST(WgmmaPlanner, ALongPromptIsTransposedIfEachBoxHasOneScale) {
  const auto is_transposed = [](bool has_block_scales, Gate gate, int n) {
    return choose(kCheckLinear, fp8_in_groups(has_block_scales, gate, n), kH100).tiling.transposed;
  };
  EXPECT_TRUE(is_transposed(true, Gate::kNone, 4160));
  EXPECT_TRUE(is_transposed(true, Gate::kStacked, 4224));
  EXPECT_FALSE(is_transposed(true, Gate::kStacked, 4160));
  EXPECT_FALSE(is_transposed(false, Gate::kNone, 4096));
}

std::vector<Tiling> all_tilings() {
  std::vector<Tiling> tilings;
  for (int tokens = sm90::kMinTokens; tokens <= sm90::kWideTokens; tokens += sm90::kTokenStep) {
    const bool narrow = tokens <= sm90::kNarrowTokens;
    for (int groups = 1; groups <= sm90::kMaxWarpgroups; ++groups) {
      if (!narrow && groups != 2) continue;
      for (int splits = 1; splits <= sm90::kMaxSplits; ++splits) {
        tilings.push_back({tokens, groups * sm90::kWarpgroupRows, splits});
      }
    }
  }
  return tilings;
}

/// The shrink takes turns with its places.
void check_tilings(Backend& backend, const DeviceInfo& device, const Case& c,
                   const std::vector<Tiling>& tilings) {
  using enum ShrinkPlace;
  const LayerData data(c);
  const Expected expected = reference(c, data);
  PlacedLayer layer(backend, c, data);
  const Problem problem = layer.problem();
  ASSERT_TRUE(problem.weight.has_block_scales || c.block_rows == 1) << c;
  const std::size_t bytes = cuda::kWgmma.offer(problem, device).scratch_bytes;
  std::set<int> splits_of_wide_tiles;
  std::set<ShrinkPlace> places;
  int turn = 0;
  for (const Tiling& tiling : tilings) {
    const ShrinkPlace wanted = std::array{kBeside, kApart, kBefore}[turn++ % 3];
    sm90::Schedule schedule(problem, device, tiling, wanted);
    if (!c.has_pool() || !schedule.feasible()) schedule = {problem, device, tiling};
    if (!schedule.feasible()) continue;
    if (tiling.tile_tokens > sm90::kNarrowTokens) splits_of_wide_tiles.insert(tiling.k_splits);
    places.insert(schedule.shrink.place);
    // So that blocks go on. Each must have a first tile.
    if (tiling.k_splits == 1) schedule.workers = std::min(schedule.workers, 2);
    const auto run = [&](void* scratch) {
      sm90::run(problem, schedule, scratch, backend.stream());
    };
    ASSERT_EQ(faults_of(backend, bytes, layer, expected, run), "")
        << tiling_text(tiling) << " in place " << static_cast<int>(schedule.shrink.place) << " on "
        << c;
  }
  EXPECT_GT(splits_of_wide_tiles.size(), 1U) << c;
  EXPECT_EQ(places.size(), c.has_pool() ? 3U : 1U) << c;
}

void check_all_tilings(Backend& backend, const DeviceInfo& device, const Case& c) {
  check_tilings(backend, device, c, all_tilings());
}

Case ragged_case(Suite& suite, Form form, Gate gate, int variant) {
  Case c = suite.draw(Batch::kLarge, form);
  c.dtype = variant % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
  c.tokens = suite.random().between(257, 530);
  c.k = variant % 2 == 1 ? 456 : 328;  // 8 or 6 stages
  c.columns = variant == 3 ? 331 : 328;
  c.gate = gate;
  c.bias = c.dtype;
  c.residual = variant == 0 ? std::nullopt : std::optional(c.dtype);
  c.residual_is_out = variant == 2;
  c.ranks = variant == 1 ? std::vector<int>{} : std::vector{16, 4, 72, 24};
  c.slices = 3;
  c.adjusted = variant == 2;
  return c;
}

Case in_blocks(Case c) {
  c.format = Format::kFp8;
  c.inputs = Inputs::kQuantizedPerToken;
  c.group_size = kInputGroup;
  c.block_rows = kSharedScaleRows;
  c.zero_point = false;
  c.order = Order::kPlain;
  c.exact = false;  // a token's own scale is no power of two
  return c;
}

using Wgmma = DeviceTest;

TEST_P(Wgmma, EveryTiling) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  for (const Form form : kLinearForms) {
    for (const Gate gate : kGates) {
      for (int variant = 0; variant < 4; ++variant) {
        check_all_tilings(backend(), device, ragged_case(suite, form, gate, variant));
      }
    }
  }
}

TEST_P(Wgmma, EveryTilingOfEveryOtherFormat) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  for (const Case& format : every_other_format()) {
    Case c =
        ragged_case(suite, Form::kDense, suite.random().pick(kGates), suite.random().between(0, 3));
    c.k += 512;  // past the first piece of scales
    check_all_tilings(backend(), device, with_format_of(format, c));
  }
}

TEST_P(Wgmma, EveryTilingOfFp8InputsAfterANorm) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  for (const int group_size : {0, 128}) {
    for (const Gate gate : {Gate::kNone, Gate::kStacked}) {
      Case c = ragged_case(suite, Form::kDense, gate, 3);
      c.k += 1024;
      c.format = Format::kFp8;
      c.inputs = Inputs::kQuantizedPerToken;
      c.group_size = group_size;
      check_all_tilings(backend(), device, with_norm(Norm::kSumInResidual, c.dtype, c));
    }
  }
}

TEST_P(Wgmma, EveryTilingOfFp8InBlocks) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  for (const Gate gate : kGates) {
    for (int variant = 0; variant < 4; ++variant) {
      Case c = in_blocks(ragged_case(suite, Form::kW8A8, gate, variant));
      // Past the scales that a warp first holds, with a split K too.
      c.k += gate == Gate::kNone ? 4096 : 2048;
      c.scale_dtype = std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16}[variant % 3];
      // Only then do the up rows start with a block.
      if (gate == Gate::kStacked && variant < 3) c.columns = 5 * kSharedScaleRows;
      check_all_tilings(backend(), device, c);
    }
  }
}

// A tile's planes of B come in several lists, and its adapters in several batches of 32.
TEST_P(Wgmma, MorePlanesThanAListHolds) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  for (const Form form : {Form::kDense, Form::kInt8, Form::kInt4}) {
    for (const std::vector<int>& ranks : {std::vector{1024, 8, 520}, std::vector(256, 5)}) {
      Case c = ragged_case(suite, form, Gate::kStacked, 0);
      c.tokens = 256;
      c.columns = 136;
      c.ranks = ranks;
      c.ids = Ids::kRuns;
      check_all_tilings(backend(), device, c);
    }
  }
}

TEST_P(Wgmma, NoFormatIsDequantised) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  for (const Case& format : every_other_format()) {
    for (const int tokens : {1, 32, 200}) {
      const Case c =
          with_format_of(format, {.tokens = tokens, .k = 1024, .columns = 256, .ranks = {16}});
      const PlacedLayer layer(backend(), c, LayerData(c));
      const std::string_view name = choose(kCheckLinear, layer.problem(), device).kernel->name;
      EXPECT_TRUE(name.starts_with(tokens > 32 ? "cuda_wgmma" : "cuda_decode")) << name << c;
    }
  }
}

// Every block of the shrink's largest teams then has several steps.
TEST_P(Wgmma, ALongKAfterTheShrink) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Case c = Suite(backend()).draw(Batch::kLarge, Form::kInt8);
  c.tokens = 70;
  c.k = 8184;
  c.columns = 200;
  c.ranks = {16, 40};
  check_all_tilings(backend(), device, c);
}

// Small enough for racecheck, which the planner's own tilings would not take everywhere.
TEST_P(Wgmma, SanitizerTilings) {
  const DeviceInfo device = query_device(backend().device());
  if (device.capability != kH100.capability) GTEST_SKIP() << "needs compute capability 9.0";
  Suite suite(backend());
  Case c = ragged_case(suite, Form::kInt8, Gate::kNone, 2);
  c.tokens = 150;
  c.columns = 200;
  c.ranks = {16, 1024};
  c.bare_inputs = true;
  check_tilings(backend(), device, c,
                {{48, 64, 2},
                 {128, 192, 3},
                 {80, 128, 1},
                 {112, 64, 1},
                 {144, 128, 1},
                 {160, 128, 2},
                 {64, 256, 1}});
  c.ranks = {16, 8};
  c.k = 640;
  check_tilings(backend(), device, in_blocks(c),
                {{48, 64, 1}, {128, 128, 1}, {256, 128, 1}, {128, 128, 2}, {144, 128, 2}});
}

// Many windows of tokens, and more than one band of tiles.
TEST_P(Wgmma, ThousandsOfTokens) {
  if (!on_gpu()) GTEST_SKIP() << "is for the GPU's shrink";
  Suite suite(backend());
  for (const Ids ids : {Ids::kRuns, Ids::kRunsThenSingles, Ids::kSomeBad}) {
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kLarge, form);
      c.tokens = suite.random().between(3300, 4500);
      c.k = 600;
      c.columns = 72;
      c.ranks = {16, 72, 5};
      c.ids = ids;
      suite.add(c);
    }
  }
  suite.check(Takers::kReference);
}

// Tensor maps come from the driver, which wants a context on the calling thread.
TEST_P(Wgmma, TheFirstCallOfAThread) {
  Case c = Suite(backend()).draw(Batch::kLarge, Form::kInt8);
  c.ranks = {};
  const LayerData data(c);
  PlacedLayer layer(backend(), c, data);
  const Plan plan(layer.args());
  const GuardedScratch scratch(backend(), plan.scratch_bytes());
  std::async(std::launch::async, [&] { plan.run(scratch.get(), backend().stream()); }).get();
  EXPECT_EQ(layer.faults(layer.out().download(), reference(c, data)), "");
}

LINFUSE_ON_EACH_DEVICE(Wgmma);

}  // namespace
}  // namespace linfuse::test

#endif
