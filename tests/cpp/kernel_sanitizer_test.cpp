// A few small cases over each kernel's main paths, for tools that slow a kernel down 100 times:
//   compute-sanitizer --tool racecheck linfuse_tests --gtest_filter='Sanitizer.*/cuda'
#include "support/device_test.h"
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
      if (!c.lora_only) {
        c.gate = form == Form::kInt8 ? Gate::kStacked : Gate::kInterleaved;
        c.bias = c.residual = c.dtype;
      }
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
  suite.check(Takers::kReference);
}

LINFUSE_ON_EACH_DEVICE(Sanitizer);

}  // namespace
}  // namespace linfuse::test
