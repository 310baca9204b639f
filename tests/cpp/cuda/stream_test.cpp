// Every geometry of the decode kernel, as the planner picks some only for large layers.
#ifdef LINFUSE_WITH_CUDA

#include "cuda/common/kernels.h"
#include "cuda/stream/run.h"
#include "cuda/stream/sizes.h"
#include "dispatch/planner.h"
#include "support/device_test.h"
#include "support/forced_tiling.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

namespace stream = cuda::stream;

void check_all_tilings(Backend& backend, const Case& c) {
  constexpr int kWorkers = 4;  // so that blocks go on to further tiles
  const DeviceInfo device = query_device(backend.device());
  const LayerData data(c);
  const Expected expected = reference(c, data);
  PlacedLayer layer(backend, c, data);
  const Problem problem = layer.problem();
  int checked = 0;
  for (const int rows : {24, 32, 40, 48, 104, 128}) {
    const bool wide = rows > stream::kTallRows;
    if (!wide && rows > stream::kDeepRows && problem.weight.grouped()) continue;
    const stream::Geometry geometry = wide ? stream::kWide : stream::deep(c.tokens, rows);
    for (const int splits : {1, 2}) {
      const Tiling tiling{geometry.tokens(), rows, splits, kWorkers};
      if (stream::plan_shared(problem, device, geometry, tiling).stages == 0) continue;
      ASSERT_EQ(faults_with(backend, wide ? cuda::kDecodeWide : cuda::kDecodeDeep, tiling,
                            stream::scratch_bytes(problem, device, tiling), layer, expected),
                "")
          << tiling_text(tiling) << " on " << c;
      ++checked;
    }
  }
  EXPECT_GE(checked, 4) << c;
}

using Decode = DeviceTest;

TEST_P(Decode, EveryTilingOfEveryFormat) {
  if (!on_gpu()) GTEST_SKIP() << "is for the GPU's kernels";
  Suite suite(backend());
  std::vector<Case> formats = every_other_format();
  formats.push_back({.format = Format::kDense});
  formats.push_back({.format = Format::kInt8});
  formats.push_back({.dtype = DType::kFloat16, .format = Format::kInt8, .zero_point = true});
  for (const Case& format : formats) {
    for (const Gate gate : {Gate::kNone, Gate::kStacked, Gate::kInterleaved}) {
      for (const int most_tokens : {8, 16}) {
        Case c = suite.draw(Batch::kFew, Form::kDense);
        c.tokens = most_tokens - suite.random().between(0, 7);
        c.k = 1160;  // more than a deep stage of int4
        c.columns = (gate == Gate::kNone ? 384 : 192) - suite.random().pick({0, 3});
        c.gate = gate;
        check_all_tilings(backend(), with_format_of(format, c));
      }
    }
  }
}

LINFUSE_ON_EACH_DEVICE(Decode);

}  // namespace
}  // namespace linfuse::test

#endif
