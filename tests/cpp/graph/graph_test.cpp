// The graph through its C++ API, with poison around every tensor. tests/python covers the patterns.
#include <algorithm>
#include <array>

#include "support/device_test.h"
#include "support/integer_matrix.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

using graph::Executor;
using graph::Program;
using graph::Value;

constexpr int kK = 67;
constexpr int kN = 41;
constexpr int kRank = 3;

/// relu(x · Wᵀ + 2 (x · Aᵀ) · Bᵀ) · 3, with W a constant.
class AdaptedGraph : public DeviceTest {
 protected:
  static Program program_of(const IntegerMatrix& w) {
    graph::Graph g;
    const Value x = g.input("x", {DType::kFloat16, {"tokens", kK}});
    const Value a = g.input("a", {DType::kFloat16, {kRank, kK}});
    const Value b = g.input("b", {DType::kFloat16, {kN, kRank}});
    const Value base = g.matmul(x, g.transpose(g.constant(w.memory.matrix())));
    const Value delta = g.matmul(g.matmul(x, g.transpose(a)), g.transpose(b));
    const Value sum = g.add(base, g.multiply(delta, g.scalar(2)));
    g.output(
        g.multiply(g.cast(g.activation(sum, Activation::kRelu), DType::kFloat32), g.scalar(3)));
    return Program(g, {.device = backend().device(), .stream = backend().stream()});
  }

  static Matrix expected(const Matrix& x, const Matrix& w, const Matrix& a, const Matrix& b) {
    Matrix y(x.rows, kN);
    for (int token = 0; token < x.rows; ++token) {
      std::array<float, kRank> shrunk{};
      for (int r = 0; r < kRank; ++r) shrunk.at(r) = 2 * dot(x[token], a[r], kK);
      for (int n = 0; n < kN; ++n) {
        y[token][n] = 3 * std::max(dot(x[token], w[n], kK) + dot(shrunk.data(), b[n], kRank), 0.0F);
      }
    }
    return y;
  }
};

TEST_P(AdaptedGraph, RunsAtEachSizeInsideItsTensors) {
  const IntegerMatrix w(backend(), DType::kFloat16, kN, kK, {5});
  const IntegerMatrix a(backend(), DType::kFloat16, kRank, kK, {1, 1});
  const IntegerMatrix b(backend(), DType::kFloat16, kN, kRank, {2, 1});
  const Program program = program_of(w);
  ASSERT_EQ(program.partitions().size(), 1U);
  EXPECT_EQ(program.leftovers().size(), 1U);
  for (const int cuda_graphs : {0, 2}) {
    Executor executor(program, {cuda_graphs, backend().stream(), backend().fenced_allocator()});
    for (const int tokens : {2, 70, 2}) {
      const IntegerMatrix x(backend(), DType::kFloat16, tokens, kK, {3, 1});
      const IntegerMatrix y(backend(), DType::kFloat32, tokens, kN, {1, 1});
      executor.run(std::array{x.memory.matrix(), a.memory.matrix(), b.memory.matrix()},
                   std::array{y.memory.matrix()}, backend().stream());
      EXPECT_TRUE(y.now_holds(expected(x.values, w.values, a.values, b.values))) << tokens;
    }
    EXPECT_EQ(executor.statistics().replays, on_gpu() && cuda_graphs > 0 ? 1 : 0);
  }
}

TEST_P(AdaptedGraph, ABadOutputIsRefusedAndNotWritten) {
  const IntegerMatrix w(backend(), DType::kFloat16, kN, kK);
  const IntegerMatrix a(backend(), DType::kFloat16, kRank, kK);
  const IntegerMatrix y(backend(), DType::kFloat32, kN, kN);
  Executor executor(program_of(w));
  const auto refusal = [&](const void* b, const TensorView& out) {
    const std::array inputs{w.memory.matrix(), a.memory.matrix(),
                            TensorView(b, DType::kFloat16, out.device, {kN, kRank})};
    return refusal_of([&] { executor.run(inputs, std::array{out}, backend().stream()); });
  };
  EXPECT_EQ(refusal(a.memory.matrix().data, y.batches(1)),
            "Executor: output 0 has shape [1, 41, 41], expected [41, 41]");
  EXPECT_EQ(refusal(y.memory.matrix().data, y.memory.matrix()),
            "Executor: output 0 overlaps itself or another tensor, expected its own memory");
  EXPECT_TRUE(y.now_holds(y.values));
}

LINFUSE_ON_EACH_DEVICE(AdaptedGraph);

}  // namespace
}  // namespace linfuse::test
