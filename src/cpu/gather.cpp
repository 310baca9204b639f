// Borrowed factors on the CPU. A thread takes a few tokens and outputs through all of their inputs,
// and neighbours with one factor share its rows.
#include "adapters/gather.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/targets.h"
#include "cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gather.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileTokens = 8;
constexpr int kTileOutputs = 64;
constexpr int kStagedInputs = 512;

using TileSums = std::array<std::array<float, kTileOutputs>, kTileTokens>;

void add_contiguous(const gather::Product& product, const gather::Factor& factor, const Tile& tile,
                    Range inputs, TileSums& sums) {
  std::array<std::array<float, kStagedInputs>, kTileTokens> staged;
  TileSums partial;
  std::array<DotToken<float>, kTileTokens> tokens;
  const auto count = static_cast<std::size_t>(tile.tokens.size());
  for (std::size_t t = 0; t < count; ++t) {
    widen(product.x, tile.tokens.begin + static_cast<std::int64_t>(t), inputs, staged[t].data());
    tokens[t] = {DenseRow<float>(staged[t].data()), partial[t].data()};
  }
  const int size = size_of(product.dtype);
  const WeightData rows{
      .part_count = 1,
      .parts = {{factor.data + inputs.begin * size, factor.output_stride * size, factor.outputs}}};
  with_element(product.dtype, [&]<class Element>() HWY_ATTR {
    dot_rows<DenseRow<Element>, float>(rows, tile.columns, inputs.size(), {tokens.data(), count});
  });
  for (std::size_t t = 0; t < count; ++t) {
    for (std::int64_t i = 0; i < tile.columns.size(); ++i) sums[t][i] += partial[t][i];
  }
}

void add_strided(const gather::Product& product, const gather::Factor& factor, const Tile& tile,
                 Range inputs, TileSums& sums) {
  std::array<float, kTileOutputs> weights;
  for (std::int64_t k = inputs.begin; k < inputs.end; ++k) {
    for (std::int64_t i = 0; i < tile.columns.size(); ++i) {
      weights[i] =
          load_float(factor.data, product.dtype,
                     (tile.columns.begin + i) * factor.output_stride + k * factor.input_stride);
    }
    for (std::int64_t t = 0; t < tile.tokens.size(); ++t) {
      const float input = product.x.load(tile.tokens.begin + t, k);
      for (std::int64_t i = 0; i < tile.columns.size(); ++i) sums[t][i] += input * weights[i];
    }
  }
}

void finish_token(const gather::Product& product, float scale, std::int64_t token, Range columns,
                  const float* sums) {
  with_element(product.out.dtype, [&]<class Element>() HWY_ATTR {
    Element* out = reinterpret_cast<Element*>(product.out.row(token)) + columns.begin;
    for (std::int64_t i = 0; i < columns.size(); i += kLanes) {
      const std::int64_t rest = columns.size() - i;
      const Vec before = product.accumulates ? load_first(out + i, rest) : zeros();
      store_first(hn::MulAdd(splat(scale), load(sums + i), before), out + i, rest);
    }
  });
}

/// Any number of tokens that have one factor, and any of its outputs.
void multiply_run(const gather::Product& product, const gather::Factor& factor, const Tile& run) {
  const Range inputs{0, factor.inputs};
  const auto add = factor.input_stride == 1 ? add_contiguous : add_strided;
  for (std::int64_t first = run.columns.begin; first < run.columns.end; first += kTileOutputs) {
    for (std::int64_t token = run.tokens.begin; token < run.tokens.end; token += kTileTokens) {
      const Tile tile{run.tokens.piece(token, kTileTokens), run.columns.piece(first, kTileOutputs)};
      TileSums sums{};
      for (std::int64_t k = 0; k < inputs.end; k += kStagedInputs) {
        add(product, factor, tile, inputs.piece(k, kStagedInputs), sums);
      }
      for (std::int64_t t = 0; t < tile.tokens.size(); ++t) {
        finish_token(product, factor.scale, token + t, tile.columns, sums[t].data());
      }
    }
  }
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {
namespace {

HWY_EXPORT(multiply_run);

constexpr std::int64_t kTaskTokens = 8;
constexpr std::int64_t kTaskOutputs = 512;

template <class Source>
void multiply(const gather::Product& product, const Source& source) {
  const std::int64_t token_tasks = ceil_div(product.tokens, kTaskTokens);
  const std::int64_t tasks = token_tasks * ceil_div(product.max_outputs, kTaskOutputs);
  const auto multiply_on_target = HWY_DYNAMIC_DISPATCH(multiply_run);
#pragma omp parallel for schedule(dynamic) if (tasks > 1)
  for (std::int64_t task = 0; task < tasks; ++task) {
    const Range tokens =
        Range{0, product.tokens}.piece(task % token_tasks * kTaskTokens, kTaskTokens);
    for (Range run{tokens.begin, tokens.begin}; run.begin < tokens.end; run.begin = run.end) {
      const std::int64_t key = source.key(run.begin);
      while (run.end < tokens.end && source.key(run.end) == key) ++run.end;
      const gather::Factor factor = source.at(key);
      const Range outputs{0, factor.outputs};
      multiply_on_target(product, factor,
                         Tile{run, outputs.piece(task / token_tasks * kTaskOutputs, kTaskOutputs)});
    }
  }
}

}  // namespace

void run(const gather::Product& product, const gather::Stack& source) { multiply(product, source); }

void run(const gather::Product& product, const gather::Table& source) { multiply(product, source); }

}  // namespace linfuse::cpu
#endif
