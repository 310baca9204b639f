// A few small cases over each kernel's main paths, for tools that slow a kernel down 100 times:
//   compute-sanitizer --tool racecheck linfuse_tests --gtest_filter='Sanitizer.*/cuda'
#include <algorithm>
#include <memory>

#include "core/scratch.h"
#include "dispatch/kernel_list.h"
#include "support/device_test.h"
#include "support/placed_layer.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using Sanitizer = DeviceTest;

Case bare(Suite& suite, Form form, int tokens, int k, int columns) {
  Case c = suite.draw(Batch::kFew, form);
  c.tokens = tokens;
  c.k = k;
  c.columns = columns;
  c.ranks = {16, 7, 40};
  c.ids = tokens == 1 ? Ids::kAllLast : Ids::kSomeNegative;
  c.bare_inputs = true;
  return c;
}

TEST_P(Sanitizer, RaggedTiles) {
  Suite suite(backend());
  for (const int tokens : {3, 27, 70}) {
    for (const Form form : kForms) {
      Case c = bare(suite, form, tokens, form == Form::kDense ? 200 : 208, 72);
      c.slices = 3;
      c.adjusted = tokens > 3;
      if (!c.lora_only) {
        c.gate = form == Form::kInt8 ? Gate::kStacked : Gate::kInterleaved;
        c.bias = c.residual = c.dtype;
      }
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(Sanitizer, OtherFormats) {
  Suite suite(backend());
  for (const Case& format : every_other_format()) {
    const int tokens = format.dtype == DType::kFloat16 ? 3 : 30;
    suite.add(with_format_of(format, bare(suite, Form::kDense, tokens, 1203, 32)));
  }
  suite.check();
}

TEST_P(Sanitizer, Norms) {
  Suite suite(backend());
  for (const int tokens : {3, 70}) {
    for (const Form form : {Form::kDense, Form::kW8A8}) {
      for (const int k : {1208, 203}) {
        Case c = bare(suite, form, tokens, k, 32);
        c.batch_invariant = tokens == 3 && k == 203;
        suite.add(with_norm(k == 203 ? Norm::kSumInX : Norm::kSumInResidual, c.dtype, c));
      }
    }
  }
  suite.check(Takers::kReference);
}

TEST_P(Sanitizer, ShrunkValuesPastFloat16) {
  Suite suite(backend());
  for (const int tokens : {3, 70}) {
    for (const Form form : {Form::kInt8, Form::kLoraOnly}) {
      Case c = bare(suite, form, tokens, 208, 72);
      c.dtype = DType::kFloat16;
      c.exact = false;
      c.large_shrunk = true;
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(Sanitizer, LongK) {
  Suite suite(backend());
  for (const int tokens : {1, 12, 40}) {
    for (const Form form : kForms) {
      Case c = bare(suite, form, tokens, 4096, 32);
      c.gate = Gate::kNone;
      c.slices = 1;
      c.ranks = form == Form::kDense ? std::vector<int>{} : std::vector{8, 16};
      suite.add(c);
    }
  }
  suite.check();
}

TEST_P(Sanitizer, ManyTiles) {
  Suite suite(backend());
  suite.add(bare(suite, Form::kInt8, 2, 64, 9000));
  suite.add(bare(suite, Form::kDense, 9, 64, 9000));
  suite.add(bare(suite, Form::kInt8, 300, 64, 136));
  suite.add(bare(suite, Form::kLoraOnly, 300, 64, 136));
  suite.add(bare(suite, Form::kDense, 520, 64, 72));  // too many for a shrink beside the GEMM
  suite.check(Takers::kReference);
}

/// Returns how many kernels took the case.
int check_planned_for(const DeviceInfo& device, Backend& backend, const Case& c) {
  const LayerData data(c);
  const Expected expected = reference(c, data);
  PlacedLayer layer(backend, c, data);
  const Problem problem = layer.problem();
  const std::vector<std::string_view> chosen = backend.kernels();
  int ran = 0;
  for (const Kernel* kernel : kernel_list()) {
    const bool wanted = std::find(chosen.begin(), chosen.end(), kernel->name) != chosen.end();
    if (!wanted || kernel->name.ends_with("_reference")) continue;
    const Offer offer = kernel->offer(problem, device);
    if (offer.refusal != nullptr) continue;
    layer.restore();
    std::size_t room = offer.scratch_bytes + ScratchCarver::kAlignment;
    const GuardedScratch scratch(backend, room);
    void* memory = scratch.get().data;
    std::align(ScratchCarver::kAlignment, offer.scratch_bytes, memory, room);
    kernel->run(problem, device, offer.tiling, memory, backend.stream());
    EXPECT_EQ(layer.faults(layer.out().download(), expected), "") << kernel->name << " on " << c;
    EXPECT_TRUE(scratch.guards_intact()) << kernel->name << " on " << c;
    ++ran;
  }
  return ran;
}

/// With few processors, small cases go round every ring and take several tiles and passes a block.
/// The second device has the shared memory of an sm_89 card.
void check_on_few_processors(Backend& backend, const std::vector<Case>& cases) {
  DeviceInfo few = query_device(backend.device());
  few.processors = 4;
  DeviceInfo cramped = few;
  cramped.capability = std::min(few.capability, 89);
  cramped.max_shared_bytes = std::min(few.max_shared_bytes, 101376);
  int ran = 0;
  for (const DeviceInfo& device : {few, cramped}) {
    for (const Case& c : cases) ran += check_planned_for(device, backend, c);
  }
  EXPECT_GT(ran, 0);
}

TEST_P(Sanitizer, FewProcessors) {
  Suite suite(backend());
  for (const int tokens : {2, 31, 150}) {
    for (const Form form : kForms) {
      Case c = bare(suite, form, tokens, 1536, 264);
      c.ranks = {16, 200};
      c.slices = 2;
      suite.add(c);
    }
  }
  // B is several times a finish block's shared memory.
  Case wide = bare(suite, Form::kLoraOnly, 2, 64, 4000);
  wide.ranks = {512};
  wide.slices = 1;
  suite.add(wide);
  check_on_few_processors(backend(), suite.cases());
}

TEST_P(Sanitizer, OtherFormatsOnFewProcessors) {
  Suite suite(backend());
  for (const Form form : {Form::kInt4, Form::kW8A8}) {
    for (const int tokens : {20, 150}) suite.add(bare(suite, form, tokens, 2304, 264));
  }
  check_on_few_processors(backend(), suite.cases());
}

LINFUSE_ON_EACH_DEVICE(Sanitizer);

}  // namespace
}  // namespace linfuse::test
