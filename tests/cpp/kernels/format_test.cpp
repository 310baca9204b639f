// Every kernel against the fp64 reference, on int4, fp8, the 4-bit floats, groups of scales and
// W8A8.
#include "support/device_test.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelFormats = DeviceTest;

TEST_P(KernelFormats, OrdinaryCalls) {
  Suite suite(backend());
  for (int round = 0; round < 12; ++round) suite.vary([](Case&) {}, kOtherFormats);
  suite.check();
}

TEST_P(KernelFormats, KAtAndBesideTheEdgesOfBlocksAndGroups) {
  Suite suite(backend());
  for (const int k : {0,  1,   7,   15,  16,  17,  31,  32,   33,   63,   64,
                      65, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 3424}) {
    suite.vary(
        [&](Case& c) {
          c.k = k;
          c.columns = 20;
          if (k == 0) c.ranks.clear();
        },
        kOtherFormats);
  }
  suite.check();
}

TEST_P(KernelFormats, TokensAndColumnsAtTheEdgesOfTiles) {
  Suite suite(backend());
  for (const int tokens : {1, 6, 7, 15, 16, 17, 32, 33, 256, 257, 600}) {
    for (const Form form : kOtherFormats) {
      Case c = suite.draw(Batch::kFew, form);
      c.tokens = tokens;
      c.k = 160;
      c.columns = suite.random().pick({1, 7, 97, 193});
      c.x_layout = {suite.random().between(0, 3), suite.random().between(0, 3)};
      suite.add(c);
    }
  }
  suite.check();
}

// Mainloops bring in scales a few groups at a time, and a split K may start inside a group.
TEST_P(KernelFormats, LongRowsOfGroups) {
  Suite suite(backend());
  for (const int group_size : {32, 64, 128, 1024}) {
    for (const Order order : {Order::kPlain, Order::kShard}) {
      suite.vary(
          [&](Case& c) {
            c.k = suite.random().pick({2336, 5504});
            c.columns = 24;
            c.group_size = group_size;
            c.order = order;
            c.scale_dtype = suite.random().pick({c.dtype, c.dtype, c.scale_dtype});
          },
          {Form::kGroupedInt8, Form::kInt4, Form::kFp8});
    }
  }
  suite.check();
}

TEST_P(KernelFormats, LongRowsOfQuantizedInputsAndFourBitFloats) {
  Suite suite(backend());
  for (const int k : {4096, 4099, 9001, 16392}) {
    for (int round = 0; round < 2; ++round) {
      suite.vary(
          [&](Case& c) {
            c.k = k;
            c.columns = 24;
          },
          {Form::kW8A8, Form::kFloat4});
    }
  }
  suite.check();
}

TEST_P(KernelFormats, ANaNStaysInItsOwnToken) {
  Suite suite(backend());
  for (int round = 0; round < 3; ++round) {
    suite.vary([](Case& c) { c.nan_token = c.tokens / 2; }, kOtherFormats);
  }
  suite.check();
}

LINFUSE_ON_EACH_DEVICE(KernelFormats);

}  // namespace
}  // namespace linfuse::test
