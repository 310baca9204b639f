// Every kernel against the fp64 reference, over types, layouts and epilogues.
#include "support/device_test.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

using KernelOptions = DeviceTest;

constexpr auto kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr auto kGates = {Gate::kNone, Gate::kStacked, Gate::kInterleaved};

TEST_P(KernelOptions, InputAndOutputTypes) {
  Suite suite(backend());
  for (const DType dtype : kFloats) {
    for (const DType out : kFloats) {
      suite.vary([&](Case& c) {
        c.dtype = dtype;
        c.out_dtype = out;
      });
    }
  }
  suite.check();
}

// An fp32 output with no epilogue shows every sum exactly.
TEST_P(KernelOptions, Int8CodesAndZeroPointsAreExact) {
  Suite suite(backend());
  for (const DType dtype : kFloats) {
    for (const bool zero_point : {false, true}) {
      for (const Batch batch : kBatches) {
        for (const Form form : kLinearForms) {
          const Case drawn = suite.draw(batch, form);
          suite.add({.seed = drawn.seed,
                     .exact = true,
                     .dtype = dtype,
                     .tokens = drawn.tokens,
                     .k = drawn.k,
                     .columns = drawn.columns,
                     .format = drawn.format,
                     .zero_point = zero_point && form == Form::kInt8,
                     .out_dtype = DType::kFloat32});
        }
      }
    }
  }
  suite.check();
}

TEST_P(KernelOptions, ActivationsAndGates) {
  Suite suite(backend());
  for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kSilu,
                                      Activation::kGelu, Activation::kGeluTanh}) {
    for (const Gate gate : kGates) {
      // fp32 outputs without adapters are precise enough to tell the two GELUs apart.
      for (const bool precise : {false, true}) {
        suite.vary(
            [&](Case& c) {
              c.activation = activation;
              c.gate = gate;
              if (!precise) return;
              c.exact = false;
              c.out_dtype = DType::kFloat32;
              c.ranks.clear();
            },
            kLinearForms);
      }
    }
  }
  suite.check();
}

TEST_P(KernelOptions, BiasAndResidualTypes) {
  Suite suite(backend());
  for (const DType bias : kFloats) {
    for (const DType residual : kFloats) {
      suite.vary(
          [&](Case& c) {
            c.bias = bias;
            c.residual = residual;
          },
          kLinearForms);
    }
  }
  suite.check();
}

TEST_P(KernelOptions, ResidualIsOut) {
  Suite suite(backend());
  for (const Gate gate : kGates) {
    for (const int k : {128, 2048}) {
      suite.vary(
          [&](Case& c) {
            c.gate = gate;
            c.k = k;
            c.columns = 72;
            c.residual_is_out = true;
            if (suite.random().one_in(3)) c.out_dtype = DType::kFloat32;
          },
          kLinearForms);
    }
  }
  suite.check();
}

// A decode call then ends in its first launch.
TEST_P(KernelOptions, APoolThatNoTokenUses) {
  Suite suite(backend());
  for (const Gate gate : kGates) {
    for (const int columns : {70, 72}) {
      suite.vary(
          [&](Case& c) {
            c.gate = gate;
            c.k = 128;
            c.columns = columns;
            c.ranks = {16};
            c.ids = Ids::kAllNegative;
            c.residual_is_out = true;
          },
          kLinearForms);
    }
  }
  suite.check();
}

TEST_P(KernelOptions, DenseWeightInParts) {
  Suite suite(backend());
  for (const int parts : {1, 2, 3, WeightView::kMaxParts}) {
    for (const Gate gate : kGates) {
      suite.vary(
          [&](Case& c) {
            c.parts = parts;
            c.gate = gate;
            c.columns = suite.random().pick({50, 136, 384});
            c.weight_layout = {suite.random().pick({0, 8}), suite.random().pick({0, 8})};
          },
          kLinearForms);
    }
  }
  suite.check();
}

TEST_P(KernelOptions, UnalignedInputs) {
  Suite suite(backend());
  for (const Layout layout :
       {Layout{1, 0}, Layout{0, 1}, Layout{3, 5}, Layout{4, 4}, Layout{24, 8}}) {
    suite.vary([&](Case& c) { c.x_layout = layout; });
    suite.vary([&](Case& c) { c.weight_layout = layout; }, {Form::kDense});
  }
  suite.check();
}

TEST_P(KernelOptions, UnalignedOutputAndAddends) {
  Suite suite(backend());
  for (const Layout layout :
       {Layout{1, 0}, Layout{0, 1}, Layout{3, 5}, Layout{2, 2}, Layout{24, 8}}) {
    suite.vary([&](Case& c) { c.out_layout = layout; });
    suite.vary(
        [&](Case& c) {
          c.bias = c.residual = c.dtype;
          c.bias_layout = c.residual_layout = layout;
        },
        kLinearForms);
  }
  suite.check();
}

TEST_P(KernelOptions, NanStaysInItsRow) {
  Suite suite(backend());
  for (const int position : {0, 1, 2}) {
    for (const int k : {72, 1024}) {
      suite.vary([&](Case& c) {
        c.k = k;
        c.tokens = std::max<std::int64_t>(c.tokens, 2);
        c.nan_token = (c.tokens - 1) * position / 2;
        c.uneven_slices = false;  // whether a skipped slice of add_lora sees the NaN is left open
      });
    }
  }
  suite.check();
}

LINFUSE_ON_EACH_DEVICE(KernelOptions);

}  // namespace
}  // namespace linfuse::test
