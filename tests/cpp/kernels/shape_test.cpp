// Every kernel against the fp64 reference, at and beside the edges of its tiles.
#include <algorithm>

#include "core/device.h"
#include "support/device_test.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelShapes = DeviceTest;

std::vector<int> at_and_beside(std::initializer_list<int> edges, std::vector<int> others) {
  for (const int edge : edges) others.insert(others.end(), {edge - 1, edge, edge + 1});
  return others;
}

// Without this, a kernel that refused everything would be excused from every suite.
TEST_P(KernelShapes, EveryKernelTakesAnOrdinaryCall) {
  if (on_gpu() && query_device(backend().device()).capability != 90) {
    GTEST_SKIP() << "some kernels need compute capability 9.0";
  }
  for (const std::string_view kernel : backend().kernels()) {
    const auto takes = [&](Call call) { return takes_ordinary(backend(), kernel, call); };
    EXPECT_TRUE(std::any_of(kCalls.begin(), kCalls.end(), takes)) << kernel;
  }
}

TEST_P(KernelShapes, TokenEdges) {
  Suite suite(backend());
  for (const int tokens :
       at_and_beside({2, 8, 16, 32, 64, 128, 256, 512}, {4, 5, 6, 24, 48, 96, 192, 474, 1025})) {
    for (const Form form : kForms) {
      for (const bool adapted : {true, false}) {
        if (!adapted && form == Form::kLoraOnly) continue;
        Case c = suite.draw(Batch::kFew, form);
        c.tokens = tokens;
        if (tokens > 128) c.k = std::min<std::int64_t>(c.k, 208);
        c.ranks = adapted ? std::vector{16, 8, 64} : std::vector<int>{};
        suite.add(c);
      }
    }
  }
  suite.check();
}

TEST_P(KernelShapes, KEdges) {
  Suite suite(backend());
  // Aligned neighbours too, as a tuned kernel may leave an odd K to another.
  for (const int k :
       at_and_beside({8, 16, 64, 128, 256, 512, 1024},
                     {1,   24,  32,  48,  56,  72,  80,  112, 120,  136,  144,  240,
                      248, 264, 272, 333, 496, 504, 520, 528, 1008, 1016, 1032, 1040})) {
    suite.vary([&](Case& c) {
      c.k = k;
      c.columns = std::min<std::int64_t>(c.columns, 96);
    });
  }
  suite.check();
}

TEST_P(KernelShapes, OddKInAlignedRows) {
  Suite suite(backend());
  for (const int k : {1, 7, 12, 63, 65, 130, 257, 1023}) {
    suite.vary([&](Case& c) {
      c.k = k;
      c.x_layout.gap = c.weight_layout.gap = 8 - k % 8;
    });
  }
  suite.check(Takers::kReference);
}

TEST_P(KernelShapes, LongK) {
  Suite suite(backend());
  for (const int k : {3424, 3696, 4096, 4104, 14336}) {
    for (const bool exact : {false, true}) {
      suite.vary([&](Case& c) {
        c.k = k;
        c.exact = exact;
        if (!on_gpu()) c.columns = 24;
      });
    }
  }
  suite.check();
}

TEST_P(KernelShapes, NEdges) {
  Suite suite(backend());
  for (const int columns :
       at_and_beside({8, 16, 32, 64, 128, 256}, {1, 2, 24, 56, 72, 96, 120, 160, 248, 264, 520})) {
    suite.vary([&](Case& c) {
      c.columns = columns;
      c.k = std::min<std::int64_t>(c.k, 208);
      if (suite.random().one_in(2)) c.out_layout.gap = 8 - columns % 8;
    });
  }
  suite.check();
}

TEST_P(KernelShapes, ManyTilesPerWorker) {
  Suite suite(backend());
  for (const int n : {20488, 50257}) {
    suite.vary([&](Case& c) {
      if (n % 2 != 0) c.gate = Gate::kNone;
      c.columns = c.gate == Gate::kNone ? n : n / 2;
      c.k = on_gpu() ? suite.random().pick({80, 192}) : 32;
      c.tokens = std::min<std::int64_t>(c.tokens, on_gpu() ? 70 : 35);
    });
  }
  suite.check();
}

// Several tiles per block and a pipeline that wraps, at once, as in a real layer.
TEST_P(KernelShapes, WideAndDeep) {
  struct Shape {
    int tokens, k, n;
  };
  Suite suite(backend());
  for (const Shape shape :
       {Shape{1, 4096, 4096}, Shape{8, 1152, 10944}, Shape{16, 2048, 6144}, Shape{32, 1152, 10944},
        Shape{100, 2048, 4096}, Shape{600, 576, 7392}}) {
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kFew, form);
      const int shrink = on_gpu() ? 1 : 4;  // a CPU's tiles and workers are fewer
      c.tokens = shape.tokens > 128 ? shape.tokens / shrink : shape.tokens;
      c.k = shape.k / shrink;
      c.columns = shape.n / shrink / (c.gate == Gate::kNone ? 1 : 2);
      c.ranks = {16, 16, 8, 64, 16, 16, 32, 16};
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(KernelShapes, EmptyK) {
  Suite suite(backend());
  for (const bool biased : {false, true}) {
    suite.vary(
        [&](Case& c) {
          c.k = 0;
          c.ranks.clear();
          c.bias = biased ? std::optional(c.dtype) : std::nullopt;
        },
        kLinearForms);
  }
  suite.check(Takers::kReference);
}

TEST_P(KernelShapes, NoTokens) {
  Suite suite(backend());
  suite.vary([](Case& c) { c.tokens = 0; });
  suite.check();
}

LINFUSE_ON_EACH_DEVICE(KernelShapes);

}  // namespace
}  // namespace linfuse::test
