#include "cpu/epilogue.h"

#include <array>
#include <cstdint>

#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/epilogue.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/activation-inl.h"
#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// One token's values, laid out like its sums.
using TileRow = std::array<float, kMaxTileRows>;

void add_to(float* values, const float* addends, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes)
    store(load(values + i) + load(addends + i), values + i);
}

void add_bias(const Rows& bias, const Sums& sums) {
  HWY_ALIGN TileRow addends;
  widen(bias, 0, sums.rows, addends.data());
  for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; ++token) {
    add_to(sums.of(token), addends.data(), sums.rows.size());
  }
}

/// Gives an interleaved gate's sums the layout of a stacked one's.
void unzip_gate(const float* sums, std::int64_t columns, TileRow& stacked) {
  for (std::int64_t i = 0; i < columns; i += kLanes) {
    Vec gate = zeros();
    Vec up = zeros();
    hn::LoadInterleaved2(Floats(), sums + 2 * i, gate, up);
    store(gate, &stacked[i]);
    store(up, &stacked[kUpOffset + i]);
  }
}

void write_out(const Rows& out, std::int64_t token, Range columns, const float* values) {
  with_element(out.dtype, [&]<class Element>() HWY_ATTR {
    Element* to = reinterpret_cast<Element*>(out.row(token)) + columns.begin;
    const std::int64_t count = columns.size();
    for (std::int64_t i = 0; i < count; i += kLanes)
      store_first(load(values + i), to + i, count - i);
  });
}

/// Each step is a short pass over L1, so types, activations and gates do not multiply the code.
void finish_token(const Problem& problem, std::int64_t token, Range columns, float* values) {
  HWY_ALIGN TileRow stacked;
  if (problem.gate == Gate::kInterleaved) {
    unzip_gate(values, columns.size(), stacked);
    values = stacked.data();
  }
  if (problem.swiglu == Swiglu{}) {
    activate_all(problem.activation, values, columns.size());
    if (problem.gated()) combine_all(values, values + kUpOffset, columns.size());
  } else {
    apply_gates(problem.activation, problem.swiglu, values, values + kUpOffset, columns.size());
  }
  if (problem.residual.data != nullptr) {
    HWY_ALIGN TileRow residual;
    widen(problem.residual, token, columns, residual.data());
    add_to(values, residual.data(), columns.size());
  }
  write_out(problem.out, token, columns, values);
}

void finish_tokens(const Problem& problem, const Tile& tile, float* buffer) {
  if (problem.bias.data != nullptr) {
    for (int range = 0; range < row_ranges(problem); ++range) {
      add_bias(problem.bias, sums_of(problem, tile, range, buffer));
    }
  }
  const Sums sums = sums_of(problem, tile, 0, buffer);
  for (std::int64_t token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    const bool untouched = !problem.has_base() && problem.adapters.id(token) < 0;
    if (!untouched) finish_token(problem, token, tile.columns, sums.of(token));
  }
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {

HWY_EXPORT(finish_tokens);

void finish_tile(const Problem& problem, const Tile& tile, float* sums) {
  HWY_DYNAMIC_DISPATCH(finish_tokens)(problem, tile, sums);
}

}  // namespace linfuse::cpu
#endif
