// Packing, dequantising and unpacking.
#include <algorithm>
#include <cmath>
#include <set>

#include "formats/code_layout.h"
#include "ops/describe_weight.h"
#include "support/device_test.h"
#include "support/guarded.h"
#include "support/refusal.h"
#include "support/suite.h"

namespace linfuse::test {
namespace {

class Weights : public DeviceTest {
 protected:
  static PackOptions options(Format format, bool zero_point = false) {
    return {.format = format,
            .zero_point = zero_point,
            .device = backend().device(),
            .stream = backend().stream()};
  }

  static Matrix dequantized(const Weight& weight, DType dtype = DType::kFloat32) {
    GuardedMatrix out(backend(), dtype, weight.view().rows(), weight.view().k, {3, 1});
    out.restore();
    dequantize(weight.view(), out.matrix(), backend().stream());
    EXPECT_TRUE(out.guards_intact(out.download()));
    return out.values(out.download());
  }
};

Matrix random_matrix(int rows, int k) { return LayerData({.k = k, .columns = rows}).weight; }

TEST(CodeLayout, PermutesEachGroupAsTensorCoresReadIt) {
  std::set<std::int64_t> positions;
  for (int k = 32; k < 48; ++k) positions.insert(byte_position(k));
  EXPECT_EQ(positions.size(), 16);
  EXPECT_EQ(*positions.begin(), 32);
  EXPECT_EQ(*positions.rbegin(), 47);
  for (int lane = 0; lane < 4; ++lane) {
    EXPECT_EQ(byte_position(2 * lane), 4 * lane);
    EXPECT_EQ(byte_position(2 * lane + 8), 4 * lane + 1);
    EXPECT_EQ(byte_position(2 * lane + 1), 4 * lane + 2);
  }
}

TEST(CodeLayout, PutsTheInt4OfAPairSixteenBitsApart) {
  for (int lane = 0; lane < 4; ++lane) {
    for (int pair = 0; pair < 4; ++pair) {
      EXPECT_EQ(nibble_position(32 + 8 * pair + 2 * lane), 32 + 8 * lane + pair);
      EXPECT_EQ(nibble_position(32 + 8 * pair + 2 * lane + 1), 32 + 8 * lane + pair + 4);
    }
  }
}

TEST(BlockScales, HoldOnlyForTheWeightAsItWasPacked) {
  const std::vector<std::uint8_t> codes(100 * 128);
  Matrix scales(100, 1);
  std::fill_n(scales[64], 36, 2.0F);
  const auto packed = [&] {
    return pack_quantized({codes.data(), DType::kFloat8E4M3, {}, {100, 128}}, scales.view(), {},
                          {.format = Format::kFp8,
                           .group_size = 128,
                           .activations = ActivationQuantization{Format::kFp8}});
  };
  const auto in_blocks = [](const WeightView& view) {
    return describe(Check{"linear"}, view).has_block_scales;
  };
  const Weight weight = packed();
  EXPECT_TRUE(in_blocks(weight.view()));

  WeightView plain_inputs = weight.view();
  plain_inputs.activations.reset();
  EXPECT_FALSE(in_blocks(plain_inputs));

  WeightView even_rows = weight.view();
  for (TensorView* array : {even_rows.parts.data(), &even_rows.scales.value()}) {
    array->sizes[0] /= 2;
    array->strides[0] *= 2;
  }
  EXPECT_FALSE(in_blocks(even_rows));

  scales[99][0] = 3;
  EXPECT_FALSE(in_blocks(packed().view()));
}

TEST_P(Weights, Int8IsWithinHalfAStepOfAGridThatJustSpansEachRow) {
  for (const int k : {1, 15, 16, 77}) {
    for (const bool zero_point : {false, true}) {
      Matrix matrix = random_matrix(6, k);
      std::fill_n(matrix[0], k, 0.0F);
      std::for_each_n(matrix[1], k, [](float& value) { value = std::fabs(value) + 1; });
      std::for_each_n(matrix[2], k, [](float& value) { value *= 1e-20F; });
      const Matrix back = dequantized(pack(matrix.view(), options(Format::kInt8, zero_point)));
      for (int row = 0; row < matrix.rows; ++row) {
        const double low = std::min(0.0F, *std::min_element(matrix[row], matrix[row] + k));
        const double high = std::max(0.0F, *std::max_element(matrix[row], matrix[row] + k));
        const double step = zero_point ? (high - low) / 255 : std::max(high, -low) / 127;
        for (int column = 0; column < k; ++column) {
          // 255 steps of fp32 rounding are 3e-5 of one.
          ASSERT_NEAR(back[row][column], matrix[row][column], 0.5001 * step)
              << "k=" << k << " zero_point=" << zero_point << " row=" << row;
        }
      }
    }
  }
}

TEST_P(Weights, AnotherToolsCodesAreKeptExactly) {
  Suite suite(backend());
  for (const Form form : {Form::kInt8, Form::kGroupedInt8, Form::kInt4, Form::kFp8}) {
    for (const int k : {1, 31, 32, 33, 301, 512}) {
      Case c = suite.draw(Batch::kFew, form);
      c.k = k;
      SCOPED_TRACE(c);
      const LayerData data(c);
      const Weight weight = pack_codes(c, data, options(c.format));
      std::vector<std::uint8_t> unpacked(c.n() * k);
      unpack_codes(weight.view(), {unpacked.data(), info_of(c.format).code_dtype(), {}, {c.n(), k}},
                   backend().stream());
      EXPECT_EQ(unpacked, code_bytes(c, data));
      Matrix expected = data.weight;
      for (int index = 0; index < std::ssize(expected.values); ++index) {
        const int group = data.groups[index % k];
        const float zero = c.zero_point ? data.zeros[index / k][group] : 0;
        float& value = expected.values[index];
        value = round_to(c.dtype, (value - zero) * data.scales[index / k][group]);
      }
      EXPECT_EQ(dequantized(weight, c.dtype).values, expected.values);
    }
  }
}

TEST_P(Weights, ADenseWeightSharesARowMajorMatrixAndCopiesAnyOther) {
  const Matrix matrix = random_matrix(5, 5);
  GuardedMatrix placed(backend(), DType::kBFloat16, 5, 5, {.gap = 2});
  placed.write(matrix);
  TensorView view = placed.matrix();
  const Weight shared = pack(view, options(Format::kDense));
  EXPECT_EQ(shared.view().parts[0].data, view.data);
  EXPECT_EQ(shared.bytes(), 0);
  EXPECT_EQ(dequantized(shared).values, matrix.values);

  std::swap(view.strides[0], view.strides[1]);
  const Weight copied = pack(view, options(Format::kDense));
  EXPECT_EQ(copied.bytes(), 5 * 5 * 2);
  const Matrix transposed = dequantized(copied);
  for (int index = 0; index < 25; ++index) {
    EXPECT_EQ(transposed[index % 5][index / 5], matrix.values[index]);
  }
}

TEST_P(Weights, Int8TakesOneByteAParameterAndEightARow) {
  const Weight weight = pack(random_matrix(32, 4096).view(), options(Format::kInt8, true));
  EXPECT_EQ(weight.bytes(), 32 * (4096 + 8));
}

LINFUSE_ON_EACH_DEVICE(Weights);

TEST(PackErrors, NameTheArgument) {
  Matrix matrix(3, 4);
  EXPECT_EQ(refusal_of([&] { pack(matrix.view(), {.gate = Gate::kStacked}); }),
            "pack: weight has 3 rows, expected an even number for a gate");
  EXPECT_EQ(refusal_of([&] { pack(matrix.view(), {.zero_point = true}); }),
            "pack: zero_point is set, expected none for dense weights");
  EXPECT_EQ(refusal_of([&] {
              pack({matrix[0], DType::kFloat32, {}, {12}});
            }),
            "pack: weight has shape [12], expected 2 axes, or 3 for experts");
  matrix[2][1] = INFINITY;
  EXPECT_EQ(refusal_of([&] { pack(matrix.view(), {.format = Format::kInt8}); }),
            "pack: weight has a NaN or an infinity in row 2, expected finite values to quantise");
}

TEST(PackErrors, ScalesAndZeroPointsAreChecked) {
  const std::vector<std::int8_t> codes(8);
  Matrix scales(2, 1);
  Matrix zeros(2, 1);
  const auto attempt = [&] {
    pack_quantized({codes.data(), DType::kInt8, {}, {2, 4}}, scales.view(), zeros.view(),
                   {.format = Format::kInt8});
  };
  zeros[1][0] = 0.5F;
  EXPECT_EQ(refusal_of(attempt),
            "pack_quantized: zeros is 0.5 in row 1, expected a whole number from -128 to 128");
  zeros[1][0] = 129;
  EXPECT_TRUE(refusal_of(attempt).starts_with("pack_quantized: zeros is 129 in row 1"));
  scales[0][0] = NAN;
  EXPECT_EQ(refusal_of(attempt), "pack_quantized: scales is nan in row 0, expected a finite value");
  scales = Matrix(2, 2);
  EXPECT_EQ(refusal_of(attempt), "pack_quantized: scales has shape [2, 2], expected [2, 1]");
}

}  // namespace
}  // namespace linfuse::test
