// `max_scratch_bytes` against the scratch of every smaller call.
#include "core/strided.h"
#include "linfuse/moe.h"
#include "support/device_test.h"
#include "support/imaginary.h"

namespace linfuse::test {
namespace {

using MaxScratch = DeviceTest;

constexpr int kTokens = 70;
constexpr int kSide = 4096;

TensorView matrix(std::uintptr_t number, int rows, int columns = kSide,
                  DType dtype = DType::kFloat16) {
  return imaginary(number, dtype, {MaxScratch::GetParam()}, {rows, columns});
}

LinearArgs layer(int tokens) {
  return {.x = matrix(1, tokens),
          .weight = WeightView::dense(matrix(2, kSide)),
          .out = matrix(3, tokens)};
}

std::size_t bytes_of(const LinearArgs& args) { return Plan(args).scratch_bytes(); }
std::size_t bytes_of(const MoeArgs& args) { return Plan(args).scratch_bytes(); }

template <class Args>
std::size_t bytes_of(const Args& args) {
  return scratch_bytes(args);
}

/// `slack` is what the bound may have to spare.
template <class Call>
void expect_the_most(const Call& call, std::size_t slack = 0) {
  std::size_t most = 0;
  for (int tokens = 1; tokens <= kTokens; ++tokens) most = std::max(most, bytes_of(call(tokens)));
  EXPECT_GE(max_scratch_bytes(call(kTokens)), most);
  EXPECT_LE(max_scratch_bytes(call(kTokens)), most + slack);
}

TEST_P(MaxScratch, OfALayer) { expect_the_most(layer); }

TEST_P(MaxScratch, OfALayerWithABorrowedAdapter) {
  expect_the_most(
      [](int tokens) {
        return AdaptedLinearArgs{layer(tokens),
                                 {{kSide, AdapterSlice{matrix(4, 16), matrix(5, kSide, 16)}}}};
      },
      256);
}

TEST_P(MaxScratch, OfExperts) {
  const auto experts = [](std::uintptr_t number) {
    return WeightView::dense(imaginary(number, DType::kFloat16, {GetParam()}, {8, kSide, kSide}));
  };
  expect_the_most([&](int tokens) {
    return MoeArgs{.x = matrix(1, tokens),
                   .gate_up = {experts(2)},
                   .down = {experts(3)},
                   .expert_ids = matrix(4, tokens, 2, DType::kInt32),
                   .expert_weights = matrix(5, tokens, 2),
                   .out = matrix(6, tokens)};
  });
}

TEST_P(MaxScratch, OfAScaledMatmul) {
  expect_the_most([](int tokens) {
    return MatmulArgs{.a = matrix(1, tokens, kSide, DType::kInt8),
                      .b = transposed(matrix(2, kSide, kSide, DType::kInt8)),
                      .out = matrix(3, tokens),
                      .scale_a = matrix(4, tokens, 1, DType::kFloat32)};
  });
}

LINFUSE_ON_EACH_DEVICE(MaxScratch);

}  // namespace
}  // namespace linfuse::test
