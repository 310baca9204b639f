// One int8 layer serves batches of mixed adapters. On a GPU the call is captured once as a CUDA
// graph, which then follows new ids and newly loaded adapters.
#include <linfuse/linfuse.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iostream>
#include <map>
#include <random>
#include <vector>

#include "engine.h"

namespace {

using linfuse::DType;
using linfuse::TensorView;

constexpr std::int64_t kTokens = 4;
constexpr std::int64_t kInputs = 256;
constexpr std::int64_t kOutputs = 128;

using Ids = std::array<std::int32_t, kTokens>;

/// Of -1, 0 and 1, so that every sum is exact and can be checked with ==.
struct Matrix {
  Matrix(std::int64_t rows, std::int64_t columns)
      : rows(rows), columns(columns), values(rows * columns) {
    static std::mt19937 random;
    std::ranges::generate(values, [] { return static_cast<float>(random() % 3) - 1; });
  }

  [[nodiscard]] TensorView view() const {
    return {values.data(), DType::kFloat32, {}, {rows, columns}};
  }

  [[nodiscard]] std::vector<float> times(const float* x) const {
    std::vector<float> y(rows);
    for (std::int64_t i = 0; i < rows * columns; ++i) y[i / columns] += values[i] * x[i % columns];
    return y;
  }

  std::int64_t rows;
  std::int64_t columns;
  std::vector<float> values;
};

struct Adapter {
  explicit Adapter(std::int64_t rank) : a(rank, kInputs), b(kOutputs, rank) {}

  Matrix a;
  Matrix b;
};

linfuse::Weight pack_int8(const Engine& engine, const Matrix& w) {
  const std::vector<std::int8_t> codes(w.values.begin(), w.values.end());
  const std::vector<float> scales(w.rows, 1);
  return linfuse::pack_quantized(
      {codes.data(), DType::kInt8, {}, {w.rows, w.columns}},
      {scales.data(), DType::kFloat32, {}, {w.rows, 1}}, std::nullopt,
      {.format = linfuse::Format::kInt8, .device = engine.device, .stream = engine.stream});
}

linfuse::Buffer upload_as_bfloat16(const Engine& engine, const Matrix& x) {
  std::vector<std::uint16_t> bits(x.values.size());
  std::ranges::transform(x.values, bits.begin(),
                         [](float value) { return std::bit_cast<std::uint32_t>(value) >> 16; });
  linfuse::Buffer buffer = linfuse::allocate(2 * bits.size(), engine.device);
  engine.copy(buffer.get(), bits.data(), 2 * bits.size());
  return buffer;
}

std::vector<float> plain_layer(const Matrix& x, const Matrix& w,
                               const std::map<int, Adapter>& adapters, const Ids& ids) {
  std::vector<float> y;
  for (std::int64_t token = 0; token < kTokens; ++token) {
    const float* input = &x.values[token * kInputs];
    std::vector<float> row = w.times(input);
    if (ids[token] >= 0) {
      const auto& [a, b] = adapters.at(ids[token]);
      std::ranges::transform(row, b.times(a.times(input).data()), row.begin(), std::plus{});
    }
    y.insert(y.end(), row.begin(), row.end());
  }
  return y;
}

void serve(const Engine& engine) {
  const linfuse::Device device = engine.device;
  const Matrix w(kOutputs, kInputs);
  const linfuse::Weight weight = pack_int8(engine, w);
  linfuse::AdapterPool pool({.k = kInputs,
                             .widths = {kOutputs},
                             .dtype = DType::kBFloat16,
                             .device = device,
                             .stream = engine.stream});

  const Matrix x(kTokens, kInputs);
  std::vector<float> y(kTokens * kOutputs);
  const linfuse::Buffer x_memory = upload_as_bfloat16(engine, x);
  const linfuse::Buffer y_memory = linfuse::allocate(sizeof(float) * y.size(), device);
  const linfuse::Buffer id_memory = linfuse::allocate(sizeof(Ids), device);
  const linfuse::Plan plan(linfuse::LinearArgs{
      .x = {x_memory.get(), DType::kBFloat16, device, {kTokens, kInputs}},
      .weight = weight.view(),
      .out = {y_memory.get(), DType::kFloat32, device, {kTokens, kOutputs}},
      .adapters = pool.view(),
      .adapter_ids = TensorView(id_memory.get(), DType::kInt32, device, {kTokens})});
  const linfuse::Buffer scratch = linfuse::allocate(plan.scratch_bytes(), device);
  const Step step = engine.capture([&] {
    plan.run({scratch.get(), plan.scratch_bytes()}, engine.stream);
  });

  std::map<int, Adapter> adapters;
  const auto load = [&](int slot, std::int64_t rank) {
    const auto& [a, b] = adapters.insert_or_assign(slot, Adapter(rank)).first->second;
    const std::optional<linfuse::AdapterSlice> slices[] = {{{.a = a.view(), .b = b.view()}}};
    pool.load(slot, slices, engine.stream);
  };
  const auto run = [&](const Ids& ids) {
    engine.copy(id_memory.get(), ids.data(), sizeof(ids));
    step();
    engine.copy(y.data(), y_memory.get(), sizeof(float) * y.size());
    if (y != plain_layer(x, w, adapters, ids)) throw std::runtime_error("the result is wrong");
    std::cout << plan.kernel() << " served adapters";
    for (const int id : ids) std::cout << ' ' << id;
    std::cout << '\n';
  };

  load(0, 8);
  load(1, 16);
  run({0, 1, -1, 0});
  load(0, 3);
  load(5, 64);
  run({5, 0, 1, 5});
}

}  // namespace

int main() {
  try {
    serve(find_engine());
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
