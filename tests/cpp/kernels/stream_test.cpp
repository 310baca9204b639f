// Calls in sequence: overlapped launches, shared scratch, and captured graphs. On the CPU, where
// a "graph" only repeats its plans, the same tests show that a plan holds no stale routing.
#include <algorithm>
#include <deque>

#include "support/device_test.h"
#include "support/placed_layer.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelStreams = DeviceTest;

/// Layers that each read the output of the one before, with one scratch for all.
class Chain {
 public:
  Chain(Backend& backend, const std::vector<Case>& cases) : backend_(&backend), cases_(cases) {
    for (const Case& c : cases) {
      layers_.emplace_back(backend, c, data_.emplace_back(c));
      if (layers_.size() > 1) layers_.back().args().x = layers_.end()[-2].out().matrix();
    }
  }

  /// Layer i gets kernels[i % size], or the planner's choice if that refuses. Returns whether
  /// any of them ran.
  bool check(const std::vector<std::string_view>& kernels) {
    std::vector<Plan> plans;
    bool forced = false;
    std::size_t bytes = 0;
    for (const PlacedLayer& layer : layers_) {
      const std::optional<Plan> plan = layer.plan(kernels[plans.size() % kernels.size()]);
      forced = forced || plan;
      plans.push_back(plan ? *plan : layer.plan("").value());
      bytes = std::max(bytes, plans.back().scratch_bytes());
    }
    if (!forced) return false;
    const GuardedScratch scratch(*backend_, bytes);
    const auto launch = [&] {
      for (const Plan& plan : plans) plan.run(scratch.get(), backend_->stream());
    };
    const std::vector<GuardedMatrix::Image> eager = outputs_of(launch);
    for (std::size_t index = 0; index < layers_.size(); ++index) {
      if (index > 0) data_[index].x = layers_[index - 1].out().values(eager[index - 1]);
      EXPECT_EQ(layers_[index].faults(eager[index], reference(cases_[index], data_[index])), "")
          << plans[index].kernel() << " at step " << index << " on " << cases_[index];
    }
    // A graph leaves no gaps between launches, so they overlap as far as they can.
    const std::function<void()> replay = backend_->capture(launch);
    for (int repeat = 0; repeat < 2; ++repeat) {
      EXPECT_TRUE(outputs_of(replay) == eager) << kernels[0] << " replayed, from " << cases_[0];
    }
    EXPECT_TRUE(scratch.guards_intact()) << kernels[0] << " from " << cases_[0];
    return true;
  }

 private:
  std::vector<GuardedMatrix::Image> outputs_of(const std::function<void()>& launch) {
    for (PlacedLayer& layer : layers_) layer.out().restore();
    launch();
    std::vector<GuardedMatrix::Image> images;
    images.reserve(layers_.size());
    for (PlacedLayer& layer : layers_) images.push_back(layer.out().download());
    return images;
  }

  Backend* backend_;
  std::vector<Case> cases_;
  std::deque<LayerData> data_;
  std::deque<PlacedLayer> layers_;
};

std::vector<Case> draw_chain(Suite& suite, int tokens, int width) {
  std::vector<Case> cases;
  for (const Form form : {Form::kInt8, Form::kInt8, Form::kDense, Form::kDense, Form::kLoraOnly,
                          Form::kLoraOnly, Form::kInt8, Form::kDense}) {
    Case c = suite.draw(Batch::kFew, form);
    c.exact = false;
    c.dtype = DType::kBFloat16;
    c.tokens = tokens;
    c.k = cases.empty() ? width : cases.back().columns;
    c.columns = cases.size() % 2 == 0 ? width / 4 : width;
    c.ranks = cases.size() == 6 ? std::vector<int>{} : std::vector{16, 8, 32};
    c.ids = Ids::kShuffled;
    cases.push_back(c);
  }
  return cases;
}

bool takes_plain_inputs(Backend& backend, std::string_view kernel) {
  return takes_ordinary(backend, kernel, Call::kLinear) ||
         takes_ordinary(backend, kernel, Call::kAddLora);
}

TEST_P(KernelStreams, DependentCallsShareOneScratch) {
  const std::vector<std::string_view> kernels = backend().kernels();
  if (kernels.empty()) GTEST_SKIP() << "LINFUSE_TEST_KERNELS names no kernel of this device";
  Suite suite(backend());
  std::vector<std::string_view> idle = kernels;
  for (const int tokens : {1, 7, 24, 80}) {
    Chain chain(backend(), draw_chain(suite, tokens, on_gpu() ? 2048 : 256));
    for (const std::string_view kernel : kernels) {
      if (chain.check({kernel})) std::erase(idle, kernel);
    }
    chain.check(kernels);
  }
  for (const std::string_view kernel : idle)
    EXPECT_FALSE(takes_plain_inputs(backend(), kernel)) << kernel;
}

/// Returns whether `kernel` takes the case.
bool check_replays(Backend& backend, Case c, std::string_view kernel) {
  c.ids = Ids::kShuffled;  // so that add_lora's y is all numbers
  LayerData data(c);
  PlacedLayer layer(backend, c, data);
  const std::optional<Plan> plan = layer.plan(kernel);
  if (!plan) return false;
  const GuardedScratch scratch(backend, plan->scratch_bytes());
  const auto launch = [&] { plan->run(scratch.get(), backend.stream()); };
  layer.set_ids(std::vector<std::int64_t>(c.tokens, -1));
  launch();  // lets libraries initialise outside the capture
  const std::function<void()> replay = backend.capture(launch);

  const auto expect_right = [&](const char* change, const std::vector<std::int64_t>& ids) {
    data.ids = ids;
    layer.set_ids(ids);
    layer.out().restore();
    replay();
    EXPECT_EQ(layer.faults(layer.out().download(), reference(c, data)), "")
        << kernel << " after " << change << " on " << c;
  };
  const auto load = [&](int slot, int rank) {
    data.slots[slot] = draw_adapter(c, std::vector(c.slice_widths().size(), rank), c.seed + rank);
    layer.load(slot, data.slots[slot]);
  };
  for (const Ids ids : {Ids::kShuffled, Ids::kAlternating, Ids::kAllNegative}) {
    c.ids = ids;
    expect_right("new ids", draw_ids(c));
  }
  c.ids = Ids::kAlternating;
  load(1, 40);
  expect_right("replacing an adapter", draw_ids(c));
  load(c.slots() - 1, 3);
  expect_right("filling an empty slot", std::vector<std::int64_t>(c.tokens, c.slots() - 1));
  return true;
}

TEST_P(KernelStreams, AGraphFollowsNewIdsAndAdapters) {
  Suite suite(backend());
  suite.vary([](Case& c) {
    c.ranks = {8, 8, 16, 4};
    c.spare_rank = 48;
  });
  for (const std::string_view kernel : backend().kernels()) {
    int taken = 0;
    for (const Case& c : suite.cases()) taken += check_replays(backend(), c, kernel) ? 1 : 0;
    EXPECT_TRUE(taken > 0 || !takes_plain_inputs(backend(), kernel)) << kernel;
  }
}

LINFUSE_ON_EACH_DEVICE(KernelStreams);

}  // namespace
}  // namespace linfuse::test
