// Every kernel of `moe` against fp64, on every format.
#include <map>
#include <memory>

#include "core/check.h"
#include "dispatch/kernel_list.h"
#include "support/device_test.h"
#include "support/placed_experts.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

constexpr auto kAllForms = {Form::kDense, Form::kInt8, Form::kGroupedInt8, Form::kInt4,
                            Form::kFp8,   Form::kW8A8, Form::kFloat4};

class Moe : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped())
      suite_ = std::make_unique<Suite>(backend(), from_environment("LINFUSE_TEST_SEED", 0));
  }

  void TearDown() override {
    if (IsSkipped()) return;
    for (const std::string_view kernel : kernels()) EXPECT_GT(runs_[kernel], 0) << kernel;
  }

  static std::vector<std::string_view> kernels() {
    std::vector<std::string_view> names;
    for (const MoeKernel* kernel : kernel_list<MoeProblem>()) {
      if (kernel->device == GetParam()) names.push_back(kernel->name);
    }
    return names;
  }

  Random& random() { return suite_->random(); }

  /// An ordinary call, which the tuned kernels should take.
  MoeCase draw(Batch batch, Form form) {
    MoeCase c{suite_->draw(batch, form)};
    do {
      c.down = suite_->draw(batch, random().one_in(4) ? random().pick(kAllForms) : form);
    } while (c.down.dtype != c.up.dtype);
    if (c.up.has_pool() && c.down.has_pool()) c.down.ranks.resize(c.up.ranks.size(), 8);
    if (!random().one_in(5)) c.up.gate = random().pick({Gate::kStacked, Gate::kInterleaved});
    if (c.up.gate != Gate::kNone && random().one_in(3)) {
      c.up.swiglu = {1.0F, c.up.activation == Activation::kSilu ? 1.702F : 1.0F, 1.0F};
    }
    // Or the product of two sums of integers might pass the range of fp16.
    if (c.up.gate != Gate::kNone && c.up.exact) c.up.swiglu.limit = 32;
    c.experts = random().pick({1, 2, 3, 5, 8});
    c.choices = random().between(1, 4);
    c.routes = random().pick({Routes::kUniform, Routes::kCrowded, Routes::kSomeNegative});
    c.shares_factors = random().one_in(3);
    c.sets = random().one_in(3);
    return c;
  }

  /// The second run finds other garbage in its scratch, and must give the same bits.
  void check(const MoeCase& c) {
    PlacedExperts block(backend(), c);
    for (const std::string_view kernel : kernels()) {
      const std::optional<Plan> plan = block.plan(kernel);
      ASSERT_TRUE(plan || !kernel.ends_with("_reference")) << c;
      if (!plan) continue;
      ++runs_[kernel];
      const GuardedScratch scratch(backend(), plan->scratch_bytes());
      const auto launch = [&] { plan->run(scratch.get(), backend().stream()); };
      ASSERT_EQ(block.faults(kernel, launch), "") << kernel << " on " << c;
      ASSERT_TRUE(scratch.guards_intact()) << kernel << " on " << c;
      const GuardedMatrix::Image first = block.out().download();
      const GuardedScratch other(backend(), plan->scratch_bytes(), 0x01);
      block.out().restore();
      plan->run(other.get(), backend().stream());
      ASSERT_TRUE(block.out().download() == first) << kernel << " on " << c;
    }
  }

  std::unique_ptr<Suite> suite_;
  std::map<std::string_view, int> runs_;
};

TEST_P(Moe, OrdinaryCalls) {
  for (const Batch batch : kBatches) {
    for (const Form form : kAllForms) check(draw(batch, form));
  }
}

TEST_P(Moe, AnyShapeAndLayout) {
  const int cases = from_environment("LINFUSE_TEST_CASES", 600) / 10;
  for (int index = 0; index < cases && !HasFailure(); ++index) {
    MoeCase c = draw(random().pick(kBatches), random().pick(kAllForms));
    c.up.k = random().between(1, random().one_in(4) ? 700 : 140);
    c.up.columns = random().between(1, 150);
    c.down.columns = random().between(1, 150);
    c.up.batch_invariant = random().one_in(6);
    c.up.large_shrunk = c.up.has_pool() && !c.up.exact && random().one_in(6);
    if (c.up.large_shrunk) c.up.swiglu.limit = 4;
    if (c.up.large_shrunk) c.up.gate = Gate::kStacked;
    if (random().one_in(4)) c.up.out_dtype = DType::kFloat32;
    if (random().one_in(6)) c.up.nan_token = c.up.tokens / 2;
    for (Layout* layout : {&c.up.x_layout, &c.up.out_layout, &c.up.bias_layout, &c.up.id_layout,
                           &c.down.bias_layout, &c.down.weight_layout}) {
      if (random().one_in(3)) *layout = {random().between(0, 9), random().between(0, 9)};
    }
    check(c);
  }
}

TEST_P(Moe, PairsOfOneExpertAtAndBesideTheEdgesOfTiles) {
  for (const int tokens : {7, 8, 9, 31, 33, 64, 65, 127, 129, 257, 600}) {
    MoeCase c = draw(Batch::kFew, random().pick(kAllForms));
    c.up.tokens = tokens;
    c.up.k = c.up.columns = c.down.columns = 48;
    c.experts = c.choices = 1;
    c.routes = Routes::kUniform;
    check(c);
  }
}

TEST_P(Moe, ManyExpertsWhetherIdleOrCrowded) {
  for (const Routes routes : {Routes::kUniform, Routes::kCrowded, Routes::kAllNegative}) {
    for (const int tokens : {1, 170}) {
      MoeCase c = draw(Batch::kFew, Form::kInt4);
      c.up.tokens = tokens;
      c.up.k = c.up.columns = c.down.columns = 32;
      c.experts = 131;
      c.choices = 8;
      c.routes = routes;
      check(c);
    }
  }
}

// Experts have several tiles of tokens and of rows, and a block goes on from one to the next.
TEST_P(Moe, ManyTiles) {
  if (!on_gpu()) GTEST_SKIP() << "is for the GPU's tiles";
  for (const Form form : kAllForms) {
    for (const int tokens : {100, 230, 900}) {
      MoeCase c = draw(Batch::kLarge, form);
      // The first makes the mma kernel's blocks take runs of tiles, the last one short.
      const bool has_runs = tokens == 100;
      c.up.tokens = tokens;
      c.up.k = has_runs ? 64 : 192;
      c.up.columns = has_runs ? 168 : 320;
      c.down.columns = has_runs ? 264 : 328;
      c.experts = has_runs ? 240 : 9;
      c.choices = 3;
      check(c);
    }
  }
}

TEST_P(Moe, AReplayFollowsNewRouting) {
  for (const Batch batch : kBatches) {
    MoeCase c = draw(batch, Form::kInt8);
    c.up.ranks = c.down.ranks = {16, 5};
    // Only the CPU can refuse a bad id.
    c.up.ids = on_gpu() ? Ids::kSomeBad : Ids::kSomeNegative;
    PlacedExperts block(backend(), c);
    for (const std::string_view kernel : kernels()) {
      const Plan plan = block.plan(kernel).value();
      const GuardedScratch scratch(backend(), plan.scratch_bytes());
      const auto replay = backend().capture([&] { plan.run(scratch.get(), backend().stream()); });
      ++runs_[kernel];
      for (const Routes routes : {Routes::kCrowded, Routes::kAllNegative,
                                  on_gpu() ? Routes::kSomeBad : Routes::kUniform}) {
        block.reroute(routes, random().next());
        ASSERT_EQ(block.faults(kernel, replay), "") << kernel << " on " << c;
      }
    }
  }
}

TEST_P(Moe, SanitizerCases) {
  for (const Form form : kAllForms) {
    MoeCase c = draw(random().pick(kBatches), form);
    c.up.bare_inputs = c.down.bare_inputs = true;
    c.up.ranks = c.down.ranks = {20, 8};
    c.routes = Routes::kUniform;
    check(c);
  }
}

LINFUSE_ON_EACH_DEVICE(Moe);

}  // namespace
}  // namespace linfuse::test
