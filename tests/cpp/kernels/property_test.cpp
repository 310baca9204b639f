// Calls in which everything varies at once, on every kernel, against fp64.
// LINFUSE_TEST_CASES says how many, and LINFUSE_TEST_SEED picks other ones.
#include <omp.h>

#include <algorithm>

#include "dispatch/kernel_list.h"
#include "support/device_test.h"
#include "support/placed_layer.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using Properties = DeviceTest;

constexpr int kQuickCases = 600;
constexpr auto kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Anything up to `largest`, but often at or beside the edge of some tile.
int draw_size(Random& random, int largest) {
  const int size = random.between(1, random.one_in(4) ? largest : largest / 4);
  if (random.one_in(3)) return size;
  const int edge = random.pick({8, 16, 32, 64, 128});
  return (size + edge - 1) / edge * edge + random.pick({-1, 0, 0, 0, 1});
}

Layout draw_layout(Random& random) {
  if (random.one_in(4)) return {random.between(0, 9), random.between(0, 9)};
  return {random.pick({0, 0, 8, 64}), random.pick({0, 0, 8})};
}

void vary_epilogue(Random& random, Case& c) {
  if (c.bias && random.one_in(3)) c.bias = random.pick(kFloats);
  if (c.residual && random.one_in(3)) c.residual = random.pick(kFloats);
  if (random.one_in(4)) c.out_dtype = random.pick(kFloats);
  if (random.one_in(8)) {
    c.residual = c.out_type();
    c.residual_is_out = true;
  }
  if (c.format == Format::kDense && random.one_in(3)) c.parts = random.between(2, 4);
}

void vary_adapters(Random& random, Case& c) {
  if (random.one_in(2)) {
    c.ranks.resize(random.between(1, 9));
    for (int& rank : c.ranks) rank = random.between(1, random.one_in(12) ? 160 : 40);
  }
  if (random.one_in(8)) c.slices = random.between(4, 8);
  c.adjusted = random.one_in(4);
  c.ids = random.pick({Ids::kAllLast, Ids::kAlternating, Ids::kShuffled, Ids::kShuffled, Ids::kRuns,
                       Ids::kRunsThenSingles, Ids::kSomeNegative, Ids::kAllNegative});
}

Case draw_any(Suite& suite) {
  Random& random = suite.random();
  const Batch batch = random.pick(kBatches);
  Case c = suite.draw(batch, random.one_in(3) ? random.pick(kOtherFormats) : random.pick(kForms));
  if (random.one_in(8)) c.dtype = DType::kFloat32;
  if (batch == Batch::kLarge) c.tokens = draw_size(random, 400);
  c.k = draw_size(random, c.tokens > 64 ? 400 : 1200);
  c.columns = draw_size(random, 300);
  if (!c.lora_only) vary_epilogue(random, c);
  if (c.has_pool()) vary_adapters(random, c);
  if (random.one_in(10)) c.nan_token = random.between(0, static_cast<int>(c.tokens) - 1);
  for (Layout* layout : {&c.x_layout, &c.weight_layout, &c.bias_layout, &c.residual_layout,
                         &c.out_layout, &c.id_layout, &c.norm_layout}) {
    *layout = draw_layout(random);
  }
  c.large_shrunk = c.has_pool() && !c.exact && random.one_in(6);
  if (c.lora_only) return c;
  c.batch_invariant = random.one_in(6);
  if (!random.one_in(4)) return c;
  const DType weight_dtype = random.one_in(2) ? c.dtype : random.pick(kFloats);
  return with_norm(static_cast<Norm>(random.between(1, 4)), weight_dtype, c);
}

Suite draw_suite(Backend& backend, int cases) {
  Suite suite(backend, from_environment("LINFUSE_TEST_SEED", 0));
  for (int index = 0; index < cases; ++index) suite.add(draw_any(suite));
  return suite;
}

TEST_P(Properties, EveryKernelMatchesFloat64OnAnyCallThatItTakes) {
  // On a GPU most of the time is the reference's. The CPU's kernels need the threads themselves.
  draw_suite(backend(), from_environment("LINFUSE_TEST_CASES", kQuickCases))
      .check(Takers::kEveryKernel, on_gpu() ? omp_get_max_threads() : 1);
}

LINFUSE_ON_EACH_DEVICE(Properties);

/// Planning needs no GPU, so this names an untested CUDA kernel on a machine without one.
TEST(PropertyCases, ReachEveryKernelOfTheList) {
  constexpr DeviceInfo kH100{DeviceType::kCuda, 132, 90, 227 * 1024};
  Backend& cpu = *Backend::find(DeviceType::kCpu);
  std::vector<const Kernel*> unreached(kernel_list().begin(), kernel_list().end());
  const Suite suite = draw_suite(cpu, kQuickCases / 3);
  for (const Case& c : suite.cases()) {
    const PlacedLayer layer(cpu, c, LayerData(c));
    std::erase_if(unreached, [&](const Kernel* kernel) {
      const DeviceInfo device = kernel->device == DeviceType::kCuda ? kH100 : DeviceInfo{};
      return kernel->offer(layer.problem(), device).refusal == nullptr;
    });
  }
  for (const Kernel* kernel : unreached) ADD_FAILURE() << "no case runs " << kernel->name;
}

}  // namespace
}  // namespace linfuse::test
