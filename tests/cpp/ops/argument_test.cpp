// What `linear` and `add_lora` refuse, and how they say so.
#include <gtest/gtest.h>

#include <array>

#include "support/layer_data.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

constexpr DType kFloat = DType::kFloat32;

/// A valid call of 2 tokens from 8 inputs to 4 outputs, for each test to spoil.
class Arguments : public testing::Test {
 protected:
  [[nodiscard]] TensorView spare(std::initializer_list<std::int64_t> sizes, DType dtype = kFloat,
                                 std::initializer_list<std::int64_t> strides = {}) const {
    return {spare_memory.data(), dtype, {}, sizes, strides};
  }

  std::string refusal(const std::function<void(LinearArgs&)>& spoil) {
    LinearArgs args{.x = x.view(), .weight = WeightView::dense(w.view()), .out = out.view()};
    spoil(args);
    return refusal_of([&] { linear(args, {scratch.data(), scratch.size()}); });
  }

  void route(LinearArgs& args) const {
    args.adapters = pool.view();
    args.adapter_ids = TensorView(ids.data(), DType::kInt32, {}, {2});
  }

  Matrix x{2, 8};
  Matrix w{4, 8};
  Matrix out{2, 4};
  std::array<std::int32_t, 2> ids{-1, -1};
  AdapterPool pool{{.k = 8, .widths = {4}, .slots = 3}};
  std::vector<std::int64_t> spare_memory = std::vector<std::int64_t>(64);
  std::vector<std::byte> scratch = std::vector<std::byte>(1 << 24);
};

TEST_F(Arguments, Shapes) {
  EXPECT_EQ(refusal([&](auto& args) {
              args.x = spare({2, 7});
            }),
            "linear: x has shape [2, 7], expected [..., 8]");
  EXPECT_EQ(refusal([&](auto& args) { args.x = spare({}); }),
            "linear: x has shape [], expected [..., 8]");
  EXPECT_EQ(refusal([&](auto& args) {
              args.bias = spare({1, 4});
            }),
            "linear: bias has shape [1, 4], expected [4]");
  EXPECT_EQ(refusal([&](auto& args) { args.residual = spare({4}); }),
            "linear: residual has shape [4], expected [2, 4]");
  EXPECT_EQ(refusal([&](auto& args) { args.weight.gate = Gate::kStacked; }),
            "linear: out has shape [2, 4], expected [2, 2]");
  EXPECT_EQ(refusal([&](auto& args) {
              args.weight = WeightView::dense(std::array{spare({2, 8}), spare({2, 9})});
            }),
            "linear: weight has shape [2, 9], expected [2, 8]");
}

TEST_F(Arguments, TypesAndDevices) {
  EXPECT_EQ(refusal([&](auto& args) {
              args.x = spare({2, 8}, DType::kFloat16);
            }),
            "linear: weight is float32, expected float16 like x");
  EXPECT_EQ(refusal([&](auto& args) {
              args.out = spare({2, 4}, DType::kInt32);
            }),
            "linear: out is int32, expected float32, float16 or bfloat16");
  EXPECT_EQ(refusal([&](auto& args) {
              args.out.device = {DeviceType::kCuda, 1};
            }),
            "linear: out is on cuda:1, expected cpu");
  EXPECT_EQ(refusal([&](auto& args) { args.activation = static_cast<Activation>(9); }),
            "linear: activation is 9, expected 0 to 4");
}

TEST_F(Arguments, Strides) {
  EXPECT_EQ(refusal([&](auto& args) {
              args.x = spare({2, 8}, kFloat, {1, 2});
            }),
            "linear: x has shape [2, 8] with strides [1, 2], expected contiguous rows at one "
            "stride from each other");
  EXPECT_EQ(refusal([&](auto& args) {
              args.out = spare({2, 4}, kFloat, {3, 1});
            }),
            "linear: out has rows of 4 at a stride of 3, expected rows that do not overlap");
}

TEST_F(Arguments, OutMayOverlapNoInputButTheResidual) {
  EXPECT_EQ(refusal([&](auto& args) { args.out.data = x[1]; }),
            "linear: out overlaps x, expected its own memory");
  EXPECT_EQ(refusal([&](auto& args) { args.out.data = w[3]; }),
            "linear: out overlaps weight, expected its own memory");
  EXPECT_EQ(refusal([&](auto& args) {
              args.out = spare({2, 4});
              args.residual = spare({2, 4}, kFloat, {5, 1});
            }),
            "linear: out overlaps residual, expected its own memory");
}

TEST_F(Arguments, ScratchMayOverlapNoTensor) {
  const auto inside = [&](std::initializer_list<std::int64_t> sizes, DType dtype = kFloat) {
    return TensorView(scratch.data() + 16, dtype, {}, sizes);
  };
  const auto expect_refusal = [&](const char* name, const std::function<void(LinearArgs&)>& spoil) {
    EXPECT_EQ(refusal(spoil),
              std::string("linear: scratch overlaps ") + name + ", expected its own memory");
  };
  expect_refusal("x", [&](auto& args) { args.x = inside({2, 8}); });
  expect_refusal("out", [&](auto& args) { args.out = inside({2, 4}); });
  expect_refusal("bias", [&](auto& args) { args.bias = inside({4}); });
  expect_refusal("residual", [&](auto& args) { args.residual = inside({2, 4}); });
  expect_refusal("weight", [&](auto& args) { args.weight = WeightView::dense(inside({4, 8})); });
  expect_refusal("adapter_ids", [&](auto& args) {
    route(args);
    args.adapter_ids = inside({2}, DType::kInt32);
  });

  const Scratch memory{scratch.data(), scratch.size()};
  EXPECT_EQ(refusal_of([&] {
              matmul({.a = inside({2, 8}), .b = spare({8, 4}), .out = out.view()}, memory);
            }),
            "matmul: scratch overlaps a, expected its own memory");
  const TensorView id_view(ids.data(), DType::kInt32, {}, {2});
  const StackedLoraArgs stacked{out.view(), x.view(), spare({1, 4, 8}), inside({1, 4, 4}), id_view};
  EXPECT_EQ(refusal_of([&] { add_lora(stacked, memory); }),
            "add_lora: scratch overlaps b, expected its own memory");
  const AdaptedLinearArgs adapted{
      {.x = x.view(), .weight = WeightView::dense(w.view()), .out = out.view()},
      {{4, AdapterSlice{inside({1, 8}), spare({4, 1})}}}};
  EXPECT_EQ(refusal_of([&] { linear(adapted, memory); }),
            "linear: scratch overlaps the adapter's a, expected its own memory");
}

TEST_F(Arguments, APackedWeightKeepsItsOwnArrays) {
  const Matrix wide(4, 32);
  const Matrix tokens(2, 32);
  const Weight packed = pack(wide.view(), {.format = Format::kInt4, .group_size = 32});
  const auto refusal_with = [&](const std::function<void(WeightView&)>& edit) {
    return refusal([&](auto& args) {
      args.x = tokens.view();
      args.weight = packed.view();
      edit(args.weight);
    });
  };
  const std::vector<std::uint16_t> large(32, 0x4480);  // 1024 in bfloat16
  const TensorView table(large.data(), DType::kBFloat16, {}, {4, 8});
  const std::string refused =
      "linear: weight is not a packed int4 weight, expected the result of pack";
  EXPECT_EQ(refusal_with([](auto&) {}), "(it was not refused)");
  EXPECT_EQ(refusal_with([&](auto& weight) { weight.scales = table; }), refused);
  EXPECT_EQ(refusal_with([&](auto& weight) { weight.zeros = table; }), refused);
  EXPECT_EQ(refusal_with([](auto& weight) { weight.scales->dtype = DType::kBFloat16; }), refused);
  EXPECT_EQ(refusal_with([](auto& weight) { weight.seal = {}; }), refused);
}

TEST_F(Arguments, ABorrowedAdapterTakesNoGain) {
  const AdaptedLinearArgs args{
      {.x = x.view(), .weight = WeightView::dense(w.view()), .out = out.view()},
      {{4, AdapterSlice{spare({1, 8}), spare({4, 1}), 1.0F, spare({4})}}}};
  EXPECT_EQ(refusal_of([&] { scratch_bytes(args); }),
            "linear: the adapter has a gain or a bias, expected those only in a pool");
}

TEST_F(Arguments, OutAndXMayBeColumnsOfOneMatrix) {
  Matrix both(2, 12);
  both[1][0] = 3;
  w[2][0] = 5;
  linear({.x = {both[0], kFloat, {}, {2, 8}, {12, 1}},
          .weight = WeightView::dense(w.view()),
          .out = {both[0] + 8, kFloat, {}, {2, 4}, {12, 1}}},
         {scratch.data(), scratch.size()});
  EXPECT_EQ(both[1][10], 15);
}

TEST_F(Arguments, AdaptersAndIds) {
  EXPECT_EQ(refusal([&](auto& args) { args.adapters = pool.view(); }),
            "linear: got only adapters, expected both adapters and adapter_ids");
  EXPECT_EQ(
      refusal([&](auto& args) {
        route(args);
        args.adapter_ids = spare({3}, DType::kInt32);
      }),
      "linear: adapter_ids has shape [3], expected one id for each of the 2 tokens of [2, 8]");
  EXPECT_EQ(refusal([&](auto& args) {
              route(args);
              args.adapter_ids = spare({2});
            }),
            "linear: adapter_ids is float32, expected int32 or int64");
  const AdapterPool wider({.k = 8, .widths = {4, 1}});
  EXPECT_EQ(refusal([&](auto& args) {
              route(args);
              args.adapters = wider.view();
            }),
            "linear: adapters maps 8 inputs to 5 outputs, expected 8 to 4");
}

TEST_F(Arguments, ABadIdIsNamedWithItsToken) {
  const auto routed = [&](LinearArgs& args) { route(args); };
  ids = {-1, 2};
  EXPECT_TRUE(
      refusal(routed).starts_with("linear: adapter_ids is 2 for token 1, which is an empty"));
  ids = {3, -1};
  EXPECT_TRUE(refusal(routed).starts_with(
      "linear: adapter_ids is 3 for token 0, which is past the pool's 3 slots"));
}

TEST_F(Arguments, AddLoraNamesItself) {
  const TensorView id_view(ids.data(), DType::kInt32, {}, {2});
  EXPECT_EQ(refusal_of([&] {
              add_lora({spare({2, 5}), x.view(), pool.view(), id_view}, {});
            }),
            "add_lora: y has shape [2, 5], expected [2, 4]");
  EXPECT_TRUE(refusal_of([&] {
                add_lora({out.view(), x.view(), pool.view(), id_view}, {});
              }).starts_with("add_lora: scratch has 0 bytes, expected at least "));
}

TEST_F(Arguments, TensorViewsCheckThemselves) {
  EXPECT_EQ(refusal_of([&] {
              const TensorView view(x[0], kFloat, {}, {2, 3}, {1});
            }),
            "TensorView: there are 1 strides, expected 2");
  const auto refused = [&](const void* data, std::initializer_list<std::int64_t> sizes) {
    return refusal_of([&] { const TensorView view(data, kFloat, {}, sizes); });
  };
  EXPECT_TRUE(refused(x[0], {-1}).starts_with("TensorView: a size is -1"));
  EXPECT_TRUE(refused(nullptr, {1}).ends_with("expected a pointer to float32"));
  EXPECT_TRUE(refused(&scratch[1], {1}).ends_with("expected a pointer to float32"));
  EXPECT_EQ(refused(x[0], {INT64_MAX, 2}),
            "TensorView: the sizes overflow, expected at most 2^52 elements");
}

}  // namespace
}  // namespace linfuse::test
