// The kernel for int8 weights with int8 inputs, at any number of tokens. x's codes are staged row
// by row, and each thread streams its own rows of W past a block of them.
#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/pipeline.h"
#include "cpu/targets.h"
#include "formats/code_layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/w8a8.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/int8_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// Whole register tiles, whose codes stay in L2. 24 to 96 measured alike.
constexpr int kBlockTokens = 60;

constexpr int kDepthGranule = kCacheLineBytes;

/// Rows of a power of two would all compete for the same sets of the caches.
std::int64_t token_stride(const StagedInputs& staged) { return staged.depth + kDepthGranule; }

template <class Input>
Input* staged_codes(const StagedInputs& staged, std::int64_t token) {
  static_assert(2 * sizeof(Input) <= sizeof(float), "the pipeline has room for fp32");
  return reinterpret_cast<Input*>(staged.data) +
         (token - staged.tokens.begin) * token_stride(staged);
}

template <class Input>
void stage_codes(const Problem& /*problem*/, const StagedInputs& staged, Range tokens,
                 Range inputs) {
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    const auto* values =
        reinterpret_cast<const float*>(staged.source.row(token - staged.tokens.begin));
    for (std::int64_t first = inputs.begin; first < inputs.end; first += kDepthGranule) {
      std::array<float, kDepthGranule> padded{};
      std::copy(values + first, values + std::min(first + kDepthGranule, staged.inputs),
                padded.begin());
      Input* codes = staged_codes<Input>(staged, token) + first;
#pragma GCC unroll 64
      for (int input = 0; input < kDepthGranule; ++input) {
        codes[byte_position(input)] = static_cast<Input>(padded[input]);
      }
    }
  }
}

/// Adds the scaled products at `positions` to the sums.
template <class Step>
void add_span(const WeightData& weight, const StagedInputs& staged, Range positions,
              const Sums& sums) {
  using Input = typename Step::Input;
  const int tokens = static_cast<int>(sums.tokens.size());
  // What the bias of the stored bytes adds to each of a token's totals.
  std::array<std::int32_t, kBlockTokens> excess;
  for (int t = 0; t < tokens; ++t) {
    const Input* codes = staged_codes<Input>(staged, sums.tokens.begin + t);
    excess[t] = code_bias(Format::kInt8) *
                std::accumulate(codes + positions.begin, codes + positions.end, 0);
  }
  // As in the decode kernel, rows that go together lie apart, and make four long streams.
  const std::int64_t groups = ceil_div(sums.rows.size(), kIntegerRows);
  for (std::int64_t group = 0; group < groups; ++group) {
    StoredRows rows;
    std::array<float, kIntegerRows> scales;
    for (int r = 0; r < kIntegerRows; ++r) {
      const std::int64_t row = std::min(sums.rows.begin + group + r * groups, sums.rows.end - 1);
      rows[r] = reinterpret_cast<const std::uint8_t*>(weight.row(row));
      scales[r] = weight.scales.load(0, row);
    }
    std::array<RowTotals, kBlockTokens> totals;
    for_token_groups<kIntegerTokens>(tokens, [&]<int kTokens>(int first) HWY_ATTR {
      integer_dot_tile<Step, kTokens>(rows, positions,
                                      staged_codes<Input>(staged, sums.tokens.begin + first),
                                      token_stride(staged), &totals[first]);
    });
    for (int t = 0; t < tokens; ++t) {
      float* of_token = sums.of(sums.tokens.begin + t) + group;
      for (int r = 0; r < kIntegerRows; ++r) {
        of_token[r * groups] += scales[r] * static_cast<float>(totals[t][r] - excess[t]);
      }
    }
  }
}

template <class Step>
void multiply_codes(const Problem& problem, const StagedInputs& staged, const Sums& sums,
                    float* /*partials*/) {
  for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; ++token) {
    std::fill_n(sums.of(token), round_up(sums.rows.size(), kIntegerRows), 0.0F);
  }
  const Range positions{0, code_row_bytes(Format::kInt8, false, staged.inputs)};
  for (std::int64_t k = 0; k < positions.end; k += kMaxIntegerDepth) {
    add_span<Step>(problem.weight, staged, positions.piece(k, kMaxIntegerDepth), sums);
  }
}

template <class Step>
constexpr BaseProduct kProduct{.max_tile_tokens = kBlockTokens,
                               .token_granule = 1,
                               .column_granule = kMaxLanes,
                               .depth_granule = kDepthGranule,
                               .in_integers = true,
                               .needs_partials = false,
                               .stage = stage_codes<typename Step::Input>,
                               .multiply = multiply_codes<Step>};

const BaseProduct& integer_product() {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return kProduct<QuadStep>;
#endif
  return kProduct<PairStep>;
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {
namespace {

HWY_EXPORT(integer_product);

Offer offer(const Problem& problem, const DeviceInfo& device) {
  return offer_pipeline(HWY_DYNAMIC_DISPATCH(integer_product)(), problem, device);
}

void run(const Problem& problem, const DeviceInfo& /*device*/, const Tiling& tiling, void* scratch,
         Stream /*stream*/) {
  run_pipeline(HWY_DYNAMIC_DISPATCH(integer_product)(), problem, tiling, scratch);
}

}  // namespace

const Kernel kW8A8{"cpu_w8a8", DeviceType::kCpu, offer, run};

}  // namespace linfuse::cpu
#endif
