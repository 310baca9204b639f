// Every kernel against the fp64 reference, over ranks, slices and routing.
#include <array>
#include <numeric>

#include "support/device_test.h"
#include "support/placed_layer.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelAdapters = DeviceTest;

TEST_P(KernelAdapters, MixedRanksInOneBatch) {
  Suite suite(backend());
  for (const Ids ids : {Ids::kShuffled, Ids::kRuns}) {
    for (const bool exact : {false, true}) {
      suite.vary([&](Case& c) {
        c.ranks = {1, 2, 4, 7, 12, 16, 24, 64, 96};
        c.ids = ids;
        c.exact = exact;
      });
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, ShrunkValuesPastFloat16) {
  Suite suite(backend());
  const auto enlarge = [](Case& c) {
    c.dtype = DType::kFloat16;
    c.exact = false;
    c.large_shrunk = true;
    c.ranks = {1, 16, 7, 72};
  };
  for (const bool adjusted : {false, true}) {
    for (const Ids ids : {Ids::kSomeNegative, Ids::kRuns}) {
      const auto edit = [&](Case& c) {
        enlarge(c);
        c.adjusted = adjusted;
        c.ids = ids;
      };
      suite.vary(edit);
      if (adjusted) suite.vary(edit, kOtherFormats);
    }
  }
  // Several windows of the shrink, and a split K.
  for (const auto [tokens, k] : {std::array{700, 64}, {40, 8192}, {8, 8192}}) {
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kLarge, form);
      enlarge(c);
      c.tokens = tokens;
      c.k = k;
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, EachRankAlone) {
  Suite suite(backend());
  for (const int rank : {1, 2, 7, 8, 9, 15, 16, 17, 33, 64, 65, 96, 128, 129, 256, 1024}) {
    suite.vary([&](Case& c) {
      c.ranks = {rank};
      c.ids = Ids::kAllLast;
      c.k = std::min<std::int64_t>(c.k, 208);
    });
  }
  suite.check();
}

TEST_P(KernelAdapters, SmallRanksInAPoolForLargeOnes) {
  Suite suite(backend());
  for (const int spare_rank : {240, kMaxRank}) {
    suite.vary([&](Case& c) {
      c.ranks = {16, 3, 8};
      c.spare_rank = spare_rank;
    });
  }
  suite.check();
}

TEST_P(KernelAdapters, GainsAndBiases) {
  Suite suite(backend());
  for (const Gate gate : {Gate::kNone, Gate::kStacked, Gate::kInterleaved}) {
    for (const int slices : {1, 2, 5}) {
      const auto adjust = [&](Case& c) {
        c.ranks = {16, 7, 40, 8};
        c.adjusted = true;
        c.slices = slices;
        c.columns += slices == 5 ? 1 : 0;
        if (!c.lora_only) c.gate = gate;
      };
      suite.vary(adjust);
      suite.vary(adjust, kOtherFormats);
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, AwkwardAndSkippedSlices) {
  using Widths = std::vector<std::int64_t>;
  Suite suite(backend());
  for (const Widths& widths : {Widths{7}, Widths{128, 32, 32, 64}, Widths{7, 1, 121, 3, 68},
                               Widths{512, 128, 128}, Widths{100, 100}, Widths(20, 6)}) {
    for (const bool uneven : {false, true}) {
      suite.vary([&](Case& c) {
        const std::int64_t n = std::accumulate(widths.begin(), widths.end(), std::int64_t{0});
        if (n % 2 != 0) c.gate = Gate::kNone;
        c.columns = c.gate == Gate::kNone ? n : n / 2;
        c.k = std::min<std::int64_t>(c.k, 208);
        c.widths = widths;
        c.ranks = {16, 5, 24, 8};
        c.uneven_slices = uneven;
      });
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, AnAdapterThatSkipsEverySlice) {
  Suite suite(backend());
  for (const Ids ids : {Ids::kAllLast, Ids::kAlternating}) {
    suite.vary([&](Case& c) {
      c.ranks = {8, 0};
      c.ids = ids;
    });
  }
  suite.check();
}

TEST_P(KernelAdapters, IdPatterns) {
  Suite suite(backend());
  for (const Ids ids : {Ids::kAllLast, Ids::kAlternating, Ids::kShuffled, Ids::kRuns,
                        Ids::kRunsThenSingles, Ids::kSomeNegative, Ids::kAllNegative}) {
    const auto route = [&](Case& c) {
      c.ranks = {16, 8, 16, 32, 4};
      c.ids = ids;
    };
    suite.vary(route);
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kLarge, form);
      route(c);
      c.tokens = suite.random().between(300, 1100);
      c.k = 128;
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, IdTypesAndStrides) {
  Suite suite(backend());
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    for (const Layout layout : {Layout{0, 0}, Layout{0, 1}, Layout{2, 1}}) {
      suite.vary([&](Case& c) {
        c.ranks = {16, 8, 16};
        c.ids = Ids::kSomeNegative;
        c.id_dtype = dtype;
        c.id_layout = layout;
      });
    }
  }
  suite.check();
}

TEST_P(KernelAdapters, ManyAdapters) {
  Suite suite(backend());
  for (const int adapters : {32, 130}) {
    for (const int tokens : {4, 8, 32, 128, 600}) {
      for (const Form form : kForms) {
        Case c = suite.draw(Batch::kFew, form);
        c.tokens = tokens;
        c.k = 128;
        c.ranks.resize(adapters);
        for (int& rank : c.ranks) rank = suite.random().pick({4, 16, 16, 24});
        c.ids = Ids::kShuffled;
        suite.add(c);
      }
    }
  }
  suite.check();
}

void expect_refused_untouched(Backend& backend, const Case& c) {
  PlacedLayer layer(backend, c, LayerData(c));
  const GuardedMatrix::Image before = layer.out().download();
  for (const std::string_view kernel : backend.kernels()) {
    const std::optional<Plan> plan = layer.plan(kernel);
    EXPECT_TRUE(plan || !kernel.ends_with("_reference")) << c;
    if (!plan) continue;
    const GuardedScratch scratch(backend, plan->scratch_bytes());
    EXPECT_THROW(plan->run(scratch.get()), InvalidArgument) << kernel << " on " << c;
    EXPECT_TRUE(layer.out().download() == before) << kernel << " on " << c;
  }
}

TEST_P(KernelAdapters, BadIdsThrowOnTheCpuAndGiveNanRowsOnAGpu) {
  Suite suite(backend());
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    for (const Activation activation : {Activation::kRelu, Activation::kSilu}) {
      suite.vary([&](Case& c) {
        c.ranks = {16, 8, 4};
        c.ids = Ids::kSomeBad;
        c.id_dtype = dtype;
        c.activation = activation;
      });
    }
  }
  if (on_gpu()) {
    suite.check();
  } else {
    for (const Case& c : suite.cases()) expect_refused_untouched(backend(), c);
  }
}

LINFUSE_ON_EACH_DEVICE(KernelAdapters);

}  // namespace
}  // namespace linfuse::test
