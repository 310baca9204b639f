// Every kernel against the fp64 reference, with RMSNorm and the residual add in front.
#include "support/device_test.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelNorms = DeviceTest;

constexpr auto kNorms = {Norm::kAlone, Norm::kSumInResidual, Norm::kSumInX, Norm::kSumApart};

TEST_P(KernelNorms, EveryFormatAndPlaceOfTheSum) {
  Suite suite(backend());
  std::vector<Case> formats = every_other_format();
  formats.insert(formats.end(), {{.format = Format::kDense}, {.format = Format::kInt8}});
  for (const Case& format : formats) {
    for (const Batch batch : kBatches) {
      const Case c = with_format_of(format, suite.draw(batch, Form::kDense));
      const DType weight_dtype = suite.random().pick({c.dtype, DType::kFloat32});
      suite.add(with_norm(suite.random().pick(kNorms), weight_dtype, c));
    }
  }
  suite.check();
}

// A GPU's block holds 8192 inputs at a time.
TEST_P(KernelNorms, RowsOfAnyLength) {
  Suite suite(backend());
  for (const int k : {0, 1, 8, 24, 129, 4096, 8192, 8200, 16389, 17000}) {
    suite.vary(
        [&](Case& c) {
          c.k = k;
          c.tokens = std::min<std::int64_t>(c.tokens, 40);
          c.columns = 16;
          if (k == 0) c.ranks.clear();
          c = with_norm(suite.random().pick(kNorms), c.dtype, c);
        },
        {Form::kInt8, Form::kW8A8});
  }
  suite.check();
}

TEST_P(KernelNorms, ANaNStaysInItsOwnToken) {
  Suite suite(backend());
  for (const Norm norm : kNorms) {
    suite.vary(
        [&](Case& c) {
          c.nan_token = c.tokens / 2;
          c = with_norm(norm, c.dtype, c);
        },
        {Form::kDense, Form::kW8A8});
  }
  suite.check();
}

TEST_P(KernelNorms, AWeightWithNoRowsStillGetsTheSum) {
  Suite suite(backend());
  suite.add(with_norm(Norm::kSumApart, DType::kFloat32, {.tokens = 3, .columns = 0}));
  suite.check(Takers::kReference);
}

LINFUSE_ON_EACH_DEVICE(KernelNorms);

}  // namespace
}  // namespace linfuse::test
