// Rows so far apart that the last one's offset needs more than 32 bits.
#include "core/portable.h"
#include "support/device_test.h"
#include "support/placed_layer.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelOffsets = DeviceTest;

constexpr std::int64_t kFarElements = std::int64_t{1} << 31;

void copy_rows(Backend& backend, const TensorView& from, const TensorView& to) {
  std::vector<std::uint16_t> row(from.sizes[1]);
  for (std::int64_t index = 0; index < from.sizes[0]; ++index) {
    backend.download(row.data(), static_cast<std::uint16_t*>(from.data) + index * from.strides[0],
                     2 * row.size());
    backend.upload(static_cast<std::uint16_t*>(to.data) + index * to.strides[0], row.data(),
                   2 * row.size());
  }
}

/// Moves `matrix`, one of the layer's arguments, into `memory` for one run of each kernel.
void check_spread(Backend& backend, PlacedLayer& layer, TensorView& matrix, void* memory,
                  const Expected& expected) {
  const TensorView near = matrix;
  matrix.data = memory;
  matrix.strides[0] = round_up(kFarElements / (near.sizes[0] - 1) + 1, 64);
  for (const std::string_view kernel : backend.kernels()) {
    const std::optional<Plan> plan = layer.plan(kernel);
    EXPECT_TRUE(plan || !kernel.ends_with("_reference"));
    if (!plan) continue;
    layer.out().restore();
    copy_rows(backend, near, matrix);
    const GuardedScratch scratch(backend, plan->scratch_bytes());
    plan->run(scratch.get(), backend.stream());
    copy_rows(backend, matrix, near);
    EXPECT_EQ(layer.faults(layer.out().download(), expected), "") << kernel;
  }
  matrix = near;
}

TEST_P(KernelOffsets, PastTwoBillionElements) {
  // On the CPU, only the pages that hold a row are ever backed by memory.
  const Buffer memory = allocate(2 * (kFarElements + (1 << 16)), backend().device());
  Suite suite(backend());
  for (const int tokens : {3, 20, 40}) {
    for (const Form form : kForms) {
      Case c = suite.draw(Batch::kFew, form);
      c.dtype = DType::kBFloat16;
      c.tokens = tokens;
      c.columns = 24;
      SCOPED_TRACE(testing::PrintToString(c));
      const LayerData data(c);
      const Expected expected = reference(c, data);
      PlacedLayer layer(backend(), c, data);
      check_spread(backend(), layer, layer.args().x, memory.get(), expected);
      check_spread(backend(), layer, layer.args().out, memory.get(), expected);
      if (form != Form::kDense) continue;
      check_spread(backend(), layer, layer.args().weight.parts[0], memory.get(), expected);
    }
  }
}

LINFUSE_ON_EACH_DEVICE(KernelOffsets);

}  // namespace
}  // namespace linfuse::test
