#include "cpu/lora.h"

#include <algorithm>
#include <array>

#include "adapters/adjustment.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/lora.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// A is a small dense weight, and x is read where it lies, so this need not wait for staging.
template <class Element>
void shrink_ranks(const Problem& problem, const AdapterRun& run, int slice, Range ranks,
                  const Shrunk& shrunk) {
  static_assert(kRankGranule % kDotRows == 0);
  const SliceEntry& entry = run.slices[slice];
  const WeightData a{.part_count = 1,
                     .parts = {{.data = entry.a,
                                .stride_bytes = a_stride(problem.k) * size_of(problem.x.dtype),
                                .end_row = entry.rank}}};
  std::array<DotToken<Element>, kMaxRunTokens> tokens;
  for (int i = 0; i < run.token_count; ++i) {
    tokens[i] = {DenseRow<Element>(problem.x.row(run.tokens[i])),
                 shrunk.of(problem.adapters, run.tokens[i], slice) + ranks.begin};
  }
  dot_rows<DenseRow<Element>, Element>(a, ranks, problem.k,
                                       std::span(tokens).first(run.token_count));
}

void shrink_runs(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
                 RoundRobin turns) {
  with_element(problem.x.dtype, [&]<class Element>() HWY_ATTR {
    for (const AdapterRun& run : runs) {
      for (int slice = 0; slice < problem.adapters.slices; ++slice) {
        const Range ranks{0, run.slices[slice].rank};
        for (std::int64_t rank = 0; rank < ranks.end; rank += kRankGranule) {
          if (!turns.take()) continue;
          shrink_ranks<Element>(problem, run, slice, ranks.piece(rank, kRankGranule), shrunk);
        }
      }
    }
  });
}

/// The part of a slice's B, [rank, width], that lies in a tile.
template <class Element>
struct Factor {
  const Element* data;
  std::int64_t stride;
  std::int64_t width;
  int rank;
  float scale;
};

struct ExpandToken {
  const float* shrunk;
  float* sums;
};

/// Expands `kVectors` vectors from `column` on. Only a single vector may cross the factor's edge.
template <int kTokens, int kVectors, class Element>
HWY_INLINE void expand_tile(const Factor<Element>& b, std::int64_t column,
                            const ExpandToken* tokens) {
  const std::int64_t count = kVectors == 1 ? b.width - column : kLanes;
  RegisterTile<kTokens, kVectors> sums;
  clear(sums);
  for (int r = 0; r < b.rank; ++r) {
    Vec shrunk[kTokens];
    LINFUSE_UNROLL
    for (int t = 0; t < kTokens; ++t) shrunk[t] = splat(tokens[t].shrunk[r]);
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kVectors; ++v) {
      const Vec weights = load_first(b.data + r * b.stride + column + v * kLanes, count);
      LINFUSE_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[t][v] = hn::MulAdd(weights, shrunk[t], sums[t][v]);
    }
  }
  LINFUSE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kVectors; ++v) {
      float* to = tokens[t].sums + column + v * kLanes;
      store_first(hn::MulAdd(sums[t][v], splat(b.scale), load_first(to, count)), to, count);
    }
  }
}

template <int kTokens, class Element>
HWY_NOINLINE void expand_tokens(const Factor<Element> b, const ExpandToken* tokens) {
  constexpr int kStep = kVectorsPerToken * kLanes;
  std::int64_t column = 0;
  for (; column + kStep <= b.width; column += kStep) {
    expand_tile<kTokens, kVectorsPerToken>(b, column, tokens);
  }
  for (; column < b.width; column += kLanes) expand_tile<kTokens, 1>(b, column, tokens);
}

/// `rows` lie in one slice.
void adjust(const Problem& problem, const AdapterRun& run, Range rows, const Sums& sums) {
  const Adjustment* first = adjustment_of(problem, problem.adapters.id(run.tokens[0]), rows.begin);
  for (const std::int64_t token : std::span(run.tokens, run.token_count)) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      float& sum = sums.of(token)[row - sums.rows.begin];
      sum = adjusted_sum(problem, first + (row - rows.begin), token, row, sum);
    }
  }
}

template <class Element>
void expand_slice(const Problem& problem, const AdapterRun& run, int slice, const Shrunk& shrunk,
                  const Sums& sums) {
  const SliceEntry& entry = run.slices[slice];
  if (entry.rank == 0) return;
  const std::int64_t* bounds = slice_bounds(problem.adapters) + slice;
  const Range rows{std::max(bounds[0], sums.rows.begin), std::min(bounds[1], sums.rows.end)};
  const Factor<Element> b{
      .data = reinterpret_cast<const Element*>(entry.b) + (rows.begin - bounds[0]),
      .stride = b_layout(DeviceType::kCpu, bounds[1] - bounds[0], entry.rank).rank_stride,
      .width = rows.size(),
      .rank = entry.rank,
      .scale = entry.scale};
  std::array<ExpandToken, kMaxRunTokens> tokens;
  for (int i = 0; i < run.token_count; ++i) {
    tokens[i] = {shrunk.of(problem.adapters, run.tokens[i], slice),
                 sums.of(run.tokens[i]) + (rows.begin - sums.rows.begin)};
  }
  for_token_groups(run.token_count, [&]<int kTokens>(int first)
                                        HWY_ATTR { expand_tokens<kTokens>(b, &tokens[first]); });
  if (entry.adjusted) adjust(problem, run, rows, sums);
}

void expand_runs(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
                 const Sums& sums) {
  const int first_slice = slice_of_row(problem.adapters, sums.rows.begin);
  const int last_slice = slice_of_row(problem.adapters, sums.rows.end - 1);
  with_element(problem.x.dtype, [&]<class Element>() HWY_ATTR {
    for (const AdapterRun& run : runs) {
      for (int slice = first_slice; slice <= last_slice; ++slice) {
        expand_slice<Element>(problem, run, slice, shrunk, sums);
      }
    }
  });
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {

HWY_EXPORT(shrink_runs);
HWY_EXPORT(expand_runs);

void shrink(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
            RoundRobin turns) {
  HWY_DYNAMIC_DISPATCH(shrink_runs)(problem, runs, shrunk, turns);
}

void expand(const Problem& problem, std::span<const AdapterRun> runs, const Shrunk& shrunk,
            const Sums& sums) {
  HWY_DYNAMIC_DISPATCH(expand_runs)(problem, runs, shrunk, sums);
}

}  // namespace linfuse::cpu
#endif
