// The C API: its answers, and that every mistake is a status and a message.
#include "linfuse/c_api.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace linfuse::test {
namespace {

constexpr DLDataType kFloat{kDLFloat, 32, 1};
constexpr DLDevice kCpu{kDLCPU, 0};

template <class T>
struct Array {
  Array(std::vector<T> contents, std::vector<std::int64_t> sizes, DLDataType dtype = kFloat)
      : values(std::move(contents)),
        shape(std::move(sizes)),
        tensor{values.data(), kCpu, static_cast<int>(shape.size()), dtype, shape.data()} {}

  std::vector<T> values;
  std::vector<std::int64_t> shape;
  DLTensor tensor;
};

/// Two tokens of two inputs. The adapter is on the second of two slices, and serves the first
/// token.
class CApi : public testing::Test {
 protected:
  void SetUp() override {
    const linfuse_pack_options dense{sizeof(dense)};
    ASSERT_EQ(linfuse_pack(&matrix.tensor, &dense, nullptr, &weight), LINFUSE_OK);
    ASSERT_EQ(linfuse_pool_create(&pool_options, nullptr, &pool), LINFUSE_OK);
    ASSERT_EQ(load(), LINFUSE_OK);
    args.weight = weight;
    args.adapters = pool;
  }

  void TearDown() override {
    linfuse_pool_destroy(pool);
    linfuse_weight_destroy(weight);
  }

  linfuse_status load() {
    const std::array<const linfuse_adapter_slice*, 2> slices{nullptr, &slice};
    return linfuse_pool_load(pool, 1, slices.data(), slices.size(), nullptr);
  }

  linfuse_status linear(const linfuse_linear_args* call) {
    return linfuse_linear(call, scratch.data(), scratch.size(), nullptr);
  }

  void expect_refusal(linfuse_status status, const std::string& words) const {
    EXPECT_EQ(status, LINFUSE_INVALID_ARGUMENT) << words;
    EXPECT_NE(std::string(linfuse_last_error()).find(words), std::string::npos)
        << linfuse_last_error();
    EXPECT_EQ(out.values, std::vector<float>(4, 100)) << words;
  }

  Array<float> matrix{{1, 2, 3, 4}, {2, 2}};
  Array<float> x{{1, 1, 2, -3}, {2, 2}};
  Array<float> out{{100, 100, 100, 100}, {2, 2}};
  Array<float> a{{1, 2}, {1, 2}};
  Array<float> b{{5}, {1, 1}};
  Array<std::int64_t> ids{{1, -1}, {2}, {kDLInt, 64, 1}};
  std::array<std::int64_t, 2> widths{1, 1};
  std::vector<std::byte> scratch{1 << 20};
  linfuse_pool_options pool_options{sizeof(pool_options), 2, widths.data(), 2, 4, 8, kCpu, kFloat};
  linfuse_adapter_slice slice{sizeof(slice), &a.tensor, &b.tensor, 2.0};
  linfuse_linear_args args{
      .struct_size = sizeof(args), .x = &x.tensor, .out = &out.tensor, .adapter_ids = &ids.tensor};
  linfuse_weight* weight = nullptr;
  linfuse_pool* pool = nullptr;
};

TEST_F(CApi, RunsTheWholeLayerInTheScratchThatItAsksFor) {
  const Array<float> bias({1, 0}, {2});
  const Array<float> gain({2}, {1});
  slice.gain = &gain.tensor;
  ASSERT_EQ(load(), LINFUSE_OK);
  args.bias = &bias.tensor;
  args.residual = &out.tensor;
  args.activation = LINFUSE_ACTIVATION_RELU;
  std::size_t bytes = 0;
  ASSERT_EQ(linfuse_linear_scratch_bytes(&args, &bytes), LINFUSE_OK);
  scratch = std::vector<std::byte>(bytes - 1);
  expect_refusal(linear(&args), "scratch has");
  scratch = std::vector<std::byte>(bytes);
  ASSERT_EQ(linear(&args), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{104, 100 + 2 * (7 + 30), 100, 100}));
}

TEST_F(CApi, RunsExpertsInNvfp4WithAnAdapter) {
  // The gate and up rows are (1, 1) and (2, 0), and in the second expert (0.5, 6) and (-1, 4).
  const Array<std::uint8_t> codes({0x22, 0x04, 0x71, 0x6A}, {2, 2, 1}, {kDLUInt, 8, 1});
  const Array<float> scales({4, 4, 4, 4}, {2, 2, 1});
  const Array<float> divisors({4, 4, 4, 4}, {2, 2});
  const linfuse_pack_options gated{.struct_size = sizeof(gated),
                                   .format = LINFUSE_FORMAT_NVFP4,
                                   .gate = LINFUSE_GATE_STACKED,
                                   .words = LINFUSE_WORDS_LOW_FIRST,
                                   .global_divisor = &divisors.tensor};
  const Array<float> down_values({1, -1, 2, 3}, {2, 2, 1});
  const linfuse_pack_options dense{sizeof(dense)};
  linfuse_weight* gate_up = nullptr;
  linfuse_weight* down = nullptr;
  linfuse_pool* experts = nullptr;
  pool_options.experts = 2;
  ASSERT_EQ(
      linfuse_pack_quantized(&codes.tensor, &scales.tensor, nullptr, &gated, nullptr, &gate_up),
      LINFUSE_OK);
  ASSERT_EQ(linfuse_pack(&down_values.tensor, &dense, nullptr, &down), LINFUSE_OK);
  ASSERT_EQ(linfuse_pool_create(&pool_options, nullptr, &experts), LINFUSE_OK);
  const Array<float> shared_a({1, 2}, {1, 1, 2});
  const Array<float> own_b({0, 1}, {2, 1, 1});
  slice = {sizeof(slice), &shared_a.tensor, &own_b.tensor, 2.0};
  const std::array<const linfuse_adapter_slice*, 2> slices{nullptr, &slice};
  ASSERT_EQ(linfuse_pool_load(experts, 1, slices.data(), 2, nullptr), LINFUSE_OK);

  Array<std::int32_t> chosen({0, 1, 2, 0}, {2, 2}, {kDLInt, 32, 1});
  const Array<float> shares({1, 0.5F, 9, 1}, {2, 2});
  const linfuse_moe_args call{.struct_size = sizeof(call),
                              .x = &x.tensor,
                              .gate_up = gate_up,
                              .down = down,
                              .expert_ids = &chosen.tensor,
                              .expert_weights = &shares.tensor,
                              .out = &out.tensor,
                              .gate_up_adapters = experts,
                              .adapter_ids = &ids.tensor,
                              .swiglu_limit = 8};
  std::size_t bytes = 0;
  std::size_t most = 0;
  ASSERT_EQ(linfuse_moe_scratch_bytes(&call, &bytes), LINFUSE_OK);
  ASSERT_EQ(linfuse_moe_max_scratch_bytes(&call, &most), LINFUSE_OK);
  EXPECT_EQ(most, bytes);
  expect_refusal(linfuse_moe(&call, scratch.data(), bytes - 1, nullptr), "moe: scratch has");
  expect_refusal(linfuse_moe(&call, scratch.data(), bytes, nullptr), "expert_ids is 2 for token 1");
  chosen.values[2] = -1;
  ASSERT_EQ(linfuse_moe(&call, scratch.data(), bytes, nullptr), LINFUSE_OK);
  // The first token's hidden states are 2 * 2, and 6.5 * (3 + 6, clamped to 8).
  EXPECT_EQ(out.values, (std::vector<float>{4 + 26 * 2, -4 + 26 * 3, -4, 4}));
  const char* text = nullptr;
  ASSERT_EQ(linfuse_moe_explain(&call, &text), LINFUSE_OK);
  EXPECT_TRUE(std::string(text).starts_with("kernel: cpu_by_expert"));
  linfuse_pool_destroy(experts);
  linfuse_weight_destroy(down);
  linfuse_weight_destroy(gate_up);
}

TEST_F(CApi, AddsAndNormalisesInFrontOfTheLayer) {
  Array<float> residual({1, 1, 0, 1}, {2, 2});
  const Array<float> gain({4, 8}, {2});
  args.norm_weight = &gain.tensor;
  args.norm_eps = 12;  // both rows' mean square is 4
  args.norm_residual = &residual.tensor;
  args.batch_invariant = 1;
  ASSERT_EQ(linear(&args), LINFUSE_OK);
  EXPECT_EQ(residual.values, (std::vector<float>{2, 2, 2, -2}));
  EXPECT_EQ(out.values, (std::vector<float>{10, 22 + 100, -6, -10}));
}

TEST_F(CApi, TheMostScratchServesTheCallAndMayNotHoldATensor) {
  std::size_t bytes = 0;
  ASSERT_EQ(linfuse_linear_max_scratch_bytes(&args, &bytes), LINFUSE_OK);
  scratch = std::vector<std::byte>(bytes);
  x.tensor.data = scratch.data();
  expect_refusal(linear(&args), "scratch overlaps x");
  x.tensor.data = x.values.data();
  ASSERT_EQ(linear(&args), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{3, 7 + 30, -4, -6}));

  const linfuse_add_lora_args call{sizeof(call), &out.tensor, &x.tensor, pool, &ids.tensor};
  ASSERT_EQ(linfuse_add_lora_max_scratch_bytes(&call, &bytes), LINFUSE_OK);
  scratch = std::vector<std::byte>(bytes);
  ASSERT_EQ(linfuse_add_lora(&call, scratch.data(), bytes, nullptr), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{3, 7 + 60, -4, -6}));
}

TEST_F(CApi, AddsTheAdaptersAloneUntilTheyAreUnloaded) {
  const linfuse_add_lora_args call{sizeof(call), &out.tensor, &x.tensor, pool, &ids.tensor};
  std::size_t bytes = 0;
  ASSERT_EQ(linfuse_add_lora_scratch_bytes(&call, &bytes), LINFUSE_OK);
  ASSERT_EQ(linfuse_pool_unload(pool, 1, nullptr), LINFUSE_OK);
  expect_refusal(linfuse_add_lora(&call, scratch.data(), bytes, nullptr), "an empty slot");
  ASSERT_EQ(load(), LINFUSE_OK);
  ASSERT_EQ(linfuse_add_lora(&call, scratch.data(), bytes, nullptr), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{100, 130, 100, 100}));
}

TEST_F(CApi, HonoursStridesOffsetsAndAnotherToolsCodes) {
  const Array<std::uint8_t> codes({0x38, 0x40, 0x44, 0x48}, {2, 2}, {10, 8, 1});  // e4m3's 1 to 4
  const Array<float> scales({1, 0.5}, {2, 1});
  const linfuse_pack_options options{sizeof(options), LINFUSE_FORMAT_FP8, LINFUSE_GATE_STACKED};
  linfuse_weight* gated = nullptr;
  ASSERT_EQ(
      linfuse_pack_quantized(&codes.tensor, &scales.tensor, nullptr, &options, nullptr, &gated),
      LINFUSE_OK);
  const std::unique_ptr<linfuse_weight, void (*)(linfuse_weight*)> owner(gated,
                                                                         linfuse_weight_destroy);
  std::array<std::int64_t, 2> strides{2, 1};
  out.shape[1] = 1;
  out.tensor.strides = strides.data();
  out.tensor.byte_offset = sizeof(float);
  const linfuse_linear_args call{sizeof(call), &x.tensor, gated, &out.tensor};
  ASSERT_EQ(linear(&call), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{100, 3 * 3.5, 100, -4 * -3}));
}

TEST_F(CApi, NamesAMissingPointer) {
  expect_refusal(linear(nullptr), "args is NULL");
  expect_refusal(linfuse_linear_scratch_bytes(&args, nullptr), "bytes is NULL");
  expect_refusal(linfuse_pack(&matrix.tensor, nullptr, nullptr, &weight), "options is NULL");
  expect_refusal(linfuse_pool_create(&pool_options, nullptr, nullptr), "result is NULL");
  expect_refusal(linfuse_pool_load(pool, 0, nullptr, 2, nullptr), "slices is NULL");
  expect_refusal(linfuse_pool_unload(nullptr, 0, nullptr), "pool is NULL");
  slice.b = nullptr;
  expect_refusal(load(), "b is NULL");
  args.weight = nullptr;
  expect_refusal(linear(&args), "weight is NULL");
  linfuse_weight_destroy(nullptr);
  linfuse_pool_destroy(nullptr);
}

TEST_F(CApi, NamesABadTensorOrValue) {
  const DLTensor good = x.tensor;
  const auto refuses = [&](const auto& edit, const std::string& words) {
    edit(x.tensor);
    expect_refusal(linear(&args), words);
    x.tensor = good;
  };
  std::array<std::int64_t, 2> backwards{-2, 1};
  refuses([](DLTensor& t) { t.ndim = -1; }, "x has -1 axes");
  refuses([](DLTensor& t) { t.shape = nullptr; }, "x's shape is NULL");
  refuses([](DLTensor& t) { t.data = nullptr; }, "x is no valid TensorView: data");
  refuses([](DLTensor& t) { t.byte_offset = 1; }, "x is no valid TensorView: data");
  refuses([&](DLTensor& t) { t.strides = backwards.data(); }, "a stride is -2");
  refuses([](DLTensor& t) { t.dtype.bits = 64; }, "x has DLPack type code 2 with 64 bits");
  refuses([](DLTensor& t) { t.dtype.lanes = 4; }, "4 lanes");
  refuses([](DLTensor& t) { t.device.device_type = kDLMetal; }, "x is on DLPack device 8:0");
  args.activation = 256 + LINFUSE_ACTIVATION_RELU;
  expect_refusal(linear(&args), "activation is 257");
  expect_refusal(linfuse_pool_load(pool, 0, nullptr, INT64_MAX, nullptr), "count is");
  pool_options.slices = INT64_MAX;
  expect_refusal(linfuse_pool_create(&pool_options, nullptr, &pool), "slices is");
}

TEST_F(CApi, TakesALaterStructOnlyIfItsNewFieldsAreZero) {
  struct {
    linfuse_linear_args known;
    std::int64_t added;
  } later{args, 1};
  later.known.struct_size = 0;
  expect_refusal(linear(&later.known), "struct_size of 0");
  later.known.struct_size = sizeof(later);
  expect_refusal(linear(&later.known), "does not have");
  later.added = 0;
  ASSERT_EQ(linear(&later.known), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{3, 37, -4, -6}));
}

TEST_F(CApi, ReadsNoFurtherThanTheEndOfAnEarlierStruct) {
  const linfuse_allocator unusable{};
  pool_options.allocator = &unusable;
  pool_options.struct_size = offsetof(linfuse_pool_options, allocator);
  const linfuse_pack_options earlier{.struct_size = offsetof(linfuse_pack_options, allocator),
                                     .allocator = &unusable};
  TearDown();
  ASSERT_EQ(linfuse_pack(&matrix.tensor, &earlier, nullptr, &weight), LINFUSE_OK);
  ASSERT_EQ(linfuse_pool_create(&pool_options, nullptr, &pool), LINFUSE_OK);
  --pool_options.struct_size;
  expect_refusal(linfuse_pool_create(&pool_options, nullptr, &pool), "struct_size of");
}

struct Budget {
  static void* take(void* context, std::size_t bytes, DLDevice /*device*/) {
    auto& left = static_cast<Budget*>(context)->left;
    if (bytes > left) return nullptr;
    left -= bytes;
    return std::malloc(bytes);
  }

  static void give(void* context, void* memory, std::size_t bytes, DLDevice /*device*/) {
    static_cast<Budget*>(context)->left += bytes;
    std::free(memory);
  }

  std::size_t left = 1 << 16;
  linfuse_allocator allocator{sizeof(allocator), this, take, give};
};

TEST_F(CApi, AnEngineGivesTheMemoryAndSetsASlot) {
  Budget budget;
  const Array<std::int32_t> words({0xA9, 0xCB}, {1, 2}, {kDLInt, 32, 1});  // 1 to 4, plus 8
  const Array<float> scales({1, 1}, {2, 1});
  const linfuse_pack_options options{.struct_size = sizeof(options),
                                     .format = LINFUSE_FORMAT_INT4,
                                     .allocator = &budget.allocator,
                                     .k = 2,
                                     .words = LINFUSE_WORDS_GPTQ};
  pool_options.allocator = &budget.allocator;
  pool_options.reserve = 1;
  linfuse_weight* packed = nullptr;
  linfuse_pool* reserved = nullptr;
  ASSERT_EQ(
      linfuse_pack_quantized(&words.tensor, &scales.tensor, nullptr, &options, nullptr, &packed),
      LINFUSE_OK);
  ASSERT_EQ(linfuse_pool_create(&pool_options, nullptr, &reserved), LINFUSE_OK);
  const std::size_t left = std::exchange(budget.left, 0);
  EXPECT_EQ(linfuse_pool_create(&pool_options, nullptr, &reserved), LINFUSE_OUT_OF_MEMORY);
  const std::array<const linfuse_adapter_slice*, 2> slices{nullptr, &slice};
  expect_refusal(linfuse_pool_set(pool, 1, slices.data(), 2, nullptr), "without reserve");
  EXPECT_EQ(linfuse_pool_set(reserved, 1, slices.data(), 2, nullptr), LINFUSE_OK);
  args.weight = packed;
  args.adapters = reserved;
  EXPECT_EQ(linear(&args), LINFUSE_OK);
  EXPECT_EQ(out.values, (std::vector<float>{3, 7 + 30, -4, -6}));
  linfuse_pool_destroy(reserved);
  linfuse_weight_destroy(packed);
  EXPECT_EQ(left + budget.left, Budget().left);
  EXPECT_GT(budget.left, 0);
}

TEST_F(CApi, ExplainsACall) {
  const char* text = nullptr;
  ASSERT_EQ(linfuse_linear_explain(&args, &text), LINFUSE_OK);
  EXPECT_TRUE(std::string(text).starts_with("kernel: cpu_decode\n")) << text;
  EXPECT_NE(std::string(text).find("\nnot cpu_reference: "), std::string::npos) << text;
  const linfuse_add_lora_args call{sizeof(call), &out.tensor, &x.tensor, pool, &ids.tensor};
  ASSERT_EQ(linfuse_add_lora_explain(&call, &text), LINFUSE_OK);
  EXPECT_NE(std::string(text).find("\nnot cpu_w8a8: needs"), std::string::npos) << text;
  expect_refusal(linfuse_linear_explain(&args, nullptr), "text is NULL");
}

TEST_F(CApi, AMissingGpuIsADeviceError) {
  pool_options.device = {kDLCUDA, 4096};
  linfuse_pool* other = nullptr;
  EXPECT_EQ(linfuse_pool_create(&pool_options, nullptr, &other), LINFUSE_DEVICE_ERROR);
  EXPECT_EQ(other, nullptr);
  EXPECT_EQ(linear(&args), LINFUSE_OK);
}

TEST_F(CApi, EachThreadHasItsOwnLastError) {
  const linfuse_status status = linear(nullptr);
  std::thread([] {
    EXPECT_STREQ(linfuse_last_error(), "");
    linfuse_pool_unload(nullptr, 0, nullptr);
  }).join();
  expect_refusal(status, "args is NULL");
}

}  // namespace
}  // namespace linfuse::test
