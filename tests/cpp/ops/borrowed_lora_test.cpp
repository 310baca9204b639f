// LoRA on the caller's factors, with poison around every tensor. Small integers make it exact.
#include <vector>

#include "core/check.h"
#include "support/device_test.h"
#include "support/integer_matrix.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

struct Shape {
  int tokens;
  int k;
  int n;
  int rank;
  Layout layout;
};

// Both sides of the kernels' thresholds of tokens, with rows that load packed and rows that don't.
constexpr Shape kShapes[] = {{3, 72, 40, 8, {}},
                             {5, 67, 41, 3, {1, 1}},
                             {70, 264, 520, 24, {}},
                             {261, 64, 136, 16, {8}},
                             {259, 19, 35, 5, {3, 1}}};
constexpr int kSlots = 3;
constexpr int kRunTokens = 37;

/// Runs of kRunTokens, and then single tokens, with the ids -1, 0, 1, 2.
std::vector<std::int64_t> ids_of(int tokens) {
  std::vector<std::int64_t> ids(tokens);
  for (int token = 0; token < tokens; ++token) {
    ids[token] = ((token < tokens / 2 ? token / kRunTokens : token) + 1) % (kSlots + 1) - 1;
  }
  return ids;
}

struct Operands {
  Operands(Backend& backend, const Shape& s)
      : x(backend, DType::kFloat16, s.tokens, s.k, s.layout),
        a(backend, DType::kFloat16, std::int64_t{kSlots} * s.rank, s.k, {0, s.layout.offset}),
        b(backend, DType::kFloat16, std::int64_t{kSlots} * s.n, s.rank, {0, s.layout.offset}),
        y(backend, DType::kFloat32, s.tokens, s.n, s.layout),
        ids(ids_of(s.tokens)),
        delta(s.tokens, s.n) {
    for (int token = 0; token < s.tokens; ++token) {
      for (int r = 0; r < s.rank && ids[token] >= 0; ++r) {
        const float shrunk = dot(x.values[token], a.values[ids[token] * s.rank + r], s.k);
        for (int j = 0; j < s.n; ++j) delta[token][j] += shrunk * b.values[ids[token] * s.n + j][r];
      }
    }
  }

  IntegerMatrix x;
  IntegerMatrix a;
  IntegerMatrix b;
  IntegerMatrix y;
  std::vector<std::int64_t> ids;
  Matrix delta;
};

using BorrowedLora = DeviceTest;

TEST_P(BorrowedLora, StacksAreAddedToY) {
  for (const Shape& s : kShapes) {
    SCOPED_TRACE(concat(s.tokens, " tokens"));
    const Operands in(backend(), s);
    GuardedMatrix ids(backend(), DType::kInt64, s.tokens, 1, {});
    ids.write(in.ids);
    const StackedLoraArgs args{.y = in.y.memory.matrix(),
                               .x = in.x.memory.matrix(),
                               .a = in.a.batches(kSlots),
                               .b = in.b.batches(kSlots),
                               .ids = ids.vector(),
                               .scale = 0.5F};
    const GuardedScratch scratch(backend(), scratch_bytes(args));
    EXPECT_TRUE(refusal_of([&] { add_lora(args, {}); }).starts_with("add_lora: scratch has 0"));
    add_lora(args, scratch.get(), backend().stream());

    Matrix expected = in.y.values;
    for (std::size_t i = 0; i < expected.values.size(); ++i) {
      expected.values[i] += 0.5F * in.delta.values[i];
    }
    EXPECT_TRUE(in.y.now_holds(expected));
    EXPECT_TRUE(scratch.guards_intact());
  }
}

TEST_P(BorrowedLora, RequestsTakeTheirFactorsFromHostTables) {
  for (const Shape& s : kShapes) {
    SCOPED_TRACE(concat(s.tokens, " tokens"));
    const Operands in(backend(), s);
    std::vector<std::int32_t> ranks;
    std::vector<const std::uint16_t*> pointers;
    for (const std::int64_t id : in.ids) {
      ranks.push_back(id < 0 ? 0 : s.rank);
      for (const TensorView& stack : {in.a.batches(kSlots), in.b.batches(kSlots)}) {
        const auto* first = static_cast<const std::uint16_t*>(stack.data);
        pointers.push_back(id < 0 ? nullptr : first + id * stack.strides[0]);
      }
    }
    const std::vector<std::int32_t> ones(s.tokens, 1);
    const TensorView generations(ones.data(), DType::kInt32, {}, {s.tokens});
    const RequestLoraArgs args{
        .x = in.x.memory.matrix(),
        .out = in.y.memory.matrix(),
        .request_types = generations,
        .context_lengths = generations,
        .ranks = {ranks.data(), DType::kInt32, {}, {s.tokens}},
        .pointers = {static_cast<const void*>(pointers.data()), DType::kInt64, {}, {s.tokens, 2}}};
    const GuardedScratch scratch(backend(), scratch_bytes(args));
    lora_by_request(args, scratch.get(), backend().stream());
    EXPECT_TRUE(in.y.now_holds(in.delta));
    EXPECT_TRUE(scratch.guards_intact());
  }
}

LINFUSE_ON_EACH_DEVICE(BorrowedLora);

}  // namespace
}  // namespace linfuse::test
