// The checks that the kernel tests rely on must be able to fail.
#include <gtest/gtest.h>

#include <cmath>

#include "support/placed_layer.h"

namespace linfuse::test {
namespace {

Backend& cpu() { return *Backend::find(DeviceType::kCpu); }

Matrix computed(const Case& c, const LayerData& data) {
  PlacedLayer layer(cpu(), c, data);
  const Plan plan = layer.plan("cpu_reference").value();
  const GuardedScratch scratch(cpu(), plan.scratch_bytes());
  plan.run(scratch.get());
  return layer.out().values(layer.out().download());
}

Case whole_layer(DType dtype, int k) {
  return {.dtype = dtype,
          .tokens = 4,
          .k = k,
          .columns = 24,
          .format = Format::kInt8,
          .zero_point = true,
          .gate = Gate::kStacked,
          .activation = Activation::kSilu,
          .bias = dtype,
          .residual = dtype,
          .ranks = {16, 8}};
}

TEST(Comparator, RejectsOneWrongElement) {
  const Case c = whole_layer(DType::kBFloat16, 64);
  const LayerData data(c);
  const Expected expected = reference(c, data);
  const Matrix right = computed(c, data);
  ASSERT_EQ(mismatches(expected, right), "");
  for (const float wrong : {NAN, INFINITY, right[3][23] + 0.1F, right[3][23] - 0.1F}) {
    Matrix actual = right;
    actual[3][23] = wrong;
    EXPECT_TRUE(mismatches(expected, actual).ends_with("1 of 96 are wrong, the last at [3, 23]"))
        << wrong;
  }
  EXPECT_NE(mismatches(expected, Matrix(3, 24)), "");
}

TEST(Comparator, RejectsANumberWhereNanIsDue) {
  Case c = whole_layer(DType::kFloat16, 64);
  c.nan_token = 1;
  const LayerData data(c);
  Matrix actual = computed(c, data);
  ASSERT_EQ(mismatches(reference(c, data), actual), "");
  actual[1][0] = 0;
  EXPECT_NE(mismatches(reference(c, data), actual), "");
}

TEST(Comparator, AllowsNoErrorInAnExactCase) {
  Case c = whole_layer(DType::kBFloat16, 512);
  c.exact = true;
  c.gate = Gate::kNone;
  c.activation = Activation::kRelu;
  const Expected expected = reference(c, LayerData(c));
  EXPECT_EQ(expected.low.values, expected.high.values);
}

TEST(Comparator, SeesOneInputOfTheLongestSumDropped) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const bool lora_only : {false, true}) {
      Case c = whole_layer(dtype, 14336);
      if (lora_only) c = {.lora_only = true, .dtype = dtype, .tokens = 4, .k = c.k, .ranks = {16}};
      LayerData data(c);
      const Expected expected = reference(c, data);
      ASSERT_EQ(mismatches(expected, computed(c, data)), "") << c;
      for (int token = 0; token < c.tokens; ++token) data.x[token][c.k - 1] = 0;
      EXPECT_NE(mismatches(expected, computed(c, data)), "") << c;
    }
  }
}

TEST(Comparator, TellsTheTwoGelusApart) {
  Case c{.dtype = DType::kFloat32, .tokens = 4, .activation = Activation::kGelu};
  const LayerData data(c);
  const Expected expected = reference(c, data);
  c.activation = Activation::kGeluTanh;
  EXPECT_NE(mismatches(expected, computed(c, data)), "");
}

TEST(Comparator, SeesASecondRounding) {
  Case c{.tokens = 4, .residual = DType::kBFloat16};
  const LayerData data(c);
  const Expected expected = reference(c, data);
  c.residual.reset();
  Matrix actual = computed(c, data);
  for (std::size_t index = 0; index < actual.values.size(); ++index) {
    actual.values[index] = round_to(c.dtype, actual.values[index] + data.residual.values[index]);
  }
  EXPECT_NE(mismatches(expected, actual), "");
}

TEST(Guards, PoisonIsNanInEveryType) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    GuardedMatrix matrix(cpu(), dtype, 1, 1, {});
    matrix.restore();
    EXPECT_TRUE(std::isnan(matrix.values(matrix.download())[0][0]));
  }
}

TEST(Guards, NoticeAWriteBeforeBetweenOrAfterRows) {
  GuardedMatrix matrix(cpu(), DType::kFloat32, 2, 3, {.gap = 1});
  for (int index = -1; index <= 8; ++index) {
    matrix.restore();
    static_cast<float*>(matrix.matrix().data)[index] = NAN;
    const bool inside = index >= 0 && index < 7 && index != 3;
    EXPECT_EQ(matrix.guards_intact(matrix.download()), inside) << index;
    EXPECT_EQ(matrix.row_untouched(matrix.download(), 0), index < 0 || index > 2) << index;
  }
}

TEST(Guards, NoticeAWriteBesideTheScratch) {
  for (const int index : {-1, 0, 99, 100}) {
    const GuardedScratch scratch(cpu(), 100);
    static_cast<char*>(scratch.get().data)[index] = 0;
    EXPECT_EQ(scratch.guards_intact(), index >= 0 && index < 100) << index;
  }
}

}  // namespace
}  // namespace linfuse::test
