// The kernel for many tokens, where arithmetic is what takes the time.
//
// Vectors run along the tokens, and weights are broadcast. So only x and the sums are transposed,
// never W, which is far larger: a panel of its rows is converted as it lies.
//
//   for each span of K               x's span, in strips of two vectors of tokens, stays in L2
//     for each 12 rows, block of K   that panel of W, converted to fp32, stays in L1
//       for each strip               the sums of a panel and a strip stay in registers
#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/pipeline.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/prefill.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/formats/formats-inl.h"
#include "cpu/register_tile-inl.h"
#include "cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// A panel takes 12 KiB of L1, and a block of 256 tokens 256 KiB of L2.
constexpr std::int64_t kBlockDepth = 256;
constexpr int kPanelRows = 12;

constexpr int kStripVectors = 2;
constexpr int kStripTokens = kStripVectors * kLanes;

/// 24 or 12 sums, a strip's vectors and one weight fill the registers.
constexpr int kRowsInRegisters = kHas32Registers ? kPanelRows : kPanelRows / 2;

/// The same on every target, so that plans are too.
constexpr int kTokenGranule = kStripVectors * kMaxLanes;

using Panel = std::array<float, kPanelRows * kBlockDepth>;

/// The strip that starts at `token` in the block that starts at `k`: [kBlockDepth, kStripTokens].
float* staged_strip(const StagedInputs& staged, std::int64_t token, std::int64_t k) {
  return staged.data + k * round_up(staged.tokens.size(), kStripTokens) +
         (token - staged.tokens.begin) * kBlockDepth;
}

template <RowFormat Row>
void stage_strip(const StagedInputs& staged, Range tokens, std::int64_t k, float* strip) {
  HWY_ALIGN std::array<float, kStripTokens * kBlockDepth> rows;
  for (std::int64_t i = 0; i < tokens.size(); ++i) {
    stage_token<Row>(staged, tokens.begin + i, {k, k + kBlockDepth}, &rows[i * kBlockDepth]);
  }
  std::fill(rows.begin() + tokens.size() * kBlockDepth, rows.end(), 0.0F);
  transpose<kStripTokens, kBlockDepth>(rows.data(), strip, kStripTokens);
}

void stage_strips(const Problem& problem, const StagedInputs& staged, Range tokens, Range inputs) {
  static_assert(kStagingDepth % kBlockDepth == 0);
  Formats::with_format_of(problem, [&]<class Row>() HWY_ATTR {
    for (std::int64_t token = tokens.begin; token < tokens.end; token += kStripTokens) {
      for (std::int64_t k = inputs.begin; k < inputs.end; k += kBlockDepth) {
        stage_strip<Row>(staged, tokens.piece(token, kStripTokens), k,
                         staged_strip(staged, token, k));
      }
    }
  });
}

/// The part of W that makes a panel.
template <RowFormat Row>
struct PanelSource {
  std::array<Row, kPanelRows> rows;
  Range positions;
};

template <ReadByVector Row>
HWY_INLINE void convert_row(const Row row, Range positions, float* to) {
  std::int64_t k = positions.begin;
  for (; k + kLanes <= positions.end; k += kLanes, to += kLanes) store(row.at(k), to);
  if (k < positions.end) store(row.last(k, positions.end - k), to);
}

template <ReadByGroup Row>
HWY_INLINE void convert_row(const Row row, Range positions, float* to) {
  const std::int64_t group_size = row.group_size();
  const Range groups{positions.begin / group_size, ceil_div(positions.end, group_size)};
  static_assert(kBlockDepth / kBlockInputs <= WidenedGroups::kGroups);
  WidenedGroups table;
  row.read_groups(groups, table);
  for (std::int64_t k = positions.begin, index = groups.begin; index < groups.end; ++index) {
    const auto group = table.at<typename Row::Group>(index - groups.begin);
    for (const std::int64_t end = std::min((index + 1) * group_size, positions.end); k < end;
         k += Row::kInputsPerBlock) {
      LINFUSE_UNROLL
      for (int v = 0; v < Row::kInputsPerBlock / kLanes; ++v, to += kLanes)
        store(group.at(row.block(k), v), to);
    }
  }
}

template <RowFormat Row>
void convert_panel(const PanelSource<Row>& source, Panel& panel) {
  for (int r = 0; r < kPanelRows; ++r) {
    convert_row(source.rows[r], source.positions, &panel[r * kBlockDepth]);
  }
}

/// Adds the products of `kRows` rows of a panel and `kVectors` of a strip to `partials`, which is
/// [kRows, kStripTokens].
template <int kRows, int kVectors>
HWY_NOINLINE void multiply_registers(const float* panel, const float* strip, std::int64_t depth,
                                     float* partials) {
  RegisterTile<kRows, kVectors> sums;
  clear(sums);
#pragma GCC unroll 4
  for (std::int64_t k = 0; k < depth; ++k) {
    Vec inputs[kVectors];
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kVectors; ++v)
      inputs[v] = load(strip + k * kStripTokens + v * kLanes);
    LINFUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec weight = splat(panel[r * kBlockDepth + k]);
      LINFUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(weight, inputs[v], sums[r][v]);
    }
  }
  LINFUSE_UNROLL
  for (std::int64_t r = 0; r < kRows; ++r) {
    LINFUSE_UNROLL
    for (std::int64_t v = 0; v < kVectors; ++v) {
      float* to = partials + r * kStripTokens + v * kLanes;
      store(load(to) + sums[r][v], to);
    }
  }
}

void multiply_strip(const Panel& panel, const float* strip, std::int64_t tokens, std::int64_t depth,
                    float* partials) {
  if (tokens <= kLanes)
    return multiply_registers<kPanelRows, 1>(panel.data(), strip, depth, partials);
  for (std::int64_t r = 0; r < kPanelRows; r += kRowsInRegisters) {
    multiply_registers<kRowsInRegisters, kStripVectors>(&panel[r * kBlockDepth], strip, depth,
                                                        partials + r * kStripTokens);
  }
}

template <RowFormat Row>
void prefetch_row(const Row& row, Range positions) {
  for (std::int64_t k = positions.begin; k < positions.end; k += Row::kInputsPerLine) {
    prefetch_to_l2(row.address(k));
  }
}

/// Adds a panel's products with every strip to `partials`, which is [strips, kPanelRows,
/// kStripTokens]. The `next` panel is fetched a few rows per strip, as a burst would stall.
template <RowFormat Row>
void multiply_panel(const Panel& panel, const StagedInputs& staged, Range tokens, Range positions,
                    const PanelSource<Row>& next, float* partials) {
  const std::int64_t rows_per_strip =
      ceil_div(std::int64_t{kPanelRows}, ceil_div(tokens.size(), kStripTokens));
  int fetched = 0;
  for (std::int64_t token = tokens.begin; token < tokens.end; token += kStripTokens) {
    for (int i = 0; i < rows_per_strip && fetched < kPanelRows; ++i) {
      prefetch_row(next.rows[fetched++], next.positions);
    }
    multiply_strip(panel, staged_strip(staged, token, positions.begin), tokens.end - token,
                   positions.size(), partials + (token - tokens.begin) * kPanelRows);
  }
}

/// Adds a span of K to `partials`, which is [panels, strips, kPanelRows, kStripTokens].
template <RowFormat Row>
void multiply_span(const Problem& problem, const StagedInputs& staged, const Sums& sums, Range span,
                   float* partials) {
  const auto source_at = [&](std::int64_t row, std::int64_t k) HWY_ATTR {
    return PanelSource<Row>{rows_from<Row, kPanelRows>(problem.weight, sums.rows, row),
                            span.piece(k, kBlockDepth)};
  };
  HWY_ALIGN Panel panel;
  PanelSource<Row> source = source_at(sums.rows.begin, span.begin);
  for (std::int64_t row = sums.rows.begin; row < sums.rows.end; row += kPanelRows) {
    for (std::int64_t k = span.begin; k < span.end; k += kBlockDepth) {
      convert_panel(source, panel);
      if (k + kBlockDepth < span.end) {
        source.positions = span.piece(k + kBlockDepth, kBlockDepth);
      } else {
        source = source_at(row + kPanelRows, span.begin);
      }
      multiply_panel(panel, staged, sums.tokens, span.piece(k, kBlockDepth), source, partials);
    }
    partials += kPanelRows * round_up(sums.tokens.size(), kStripTokens);
  }
}

/// Scales the partials and transposes them into the sums.
template <RowFormat Row>
void collect_sums(const Problem& problem, float* partials, const Sums& sums) {
  for (std::int64_t first = sums.rows.begin; first < sums.rows.end; first += kPanelRows) {
    const auto rows = rows_from<Row, kPanelRows>(problem.weight, sums.rows, first);
    for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; token += kStripTokens) {
      const float* scaled = partials;
      for (const Row& row : rows) {
        for (int v = 0; v < kStripVectors; ++v, partials += kLanes) {
          store(load(partials) * splat(row.scale()), partials);
        }
      }
      transpose<kPanelRows, kStripTokens>(scaled, sums.of(token) + (first - sums.rows.begin),
                                          kMaxTileRows);
    }
  }
}

void multiply_panels(const Problem& problem, const StagedInputs& staged, const Sums& sums,
                     float* partials) {
  const std::int64_t padded_tokens = round_up(sums.tokens.size(), kStripTokens);
  std::fill_n(partials, round_up(sums.rows.size(), kPanelRows) * padded_tokens, 0.0F);
  // Fewer tokens leave room in L2 for more of K, and then W is read in longer runs.
  const std::int64_t span_depth = kMaxTileTokens / padded_tokens * kBlockDepth;
  Formats::with_format_of(problem, [&]<class Row>() HWY_ATTR {
    const Range positions{0, Row::positions(staged.inputs)};
    for (std::int64_t k = 0; k < positions.end; k += span_depth) {
      multiply_span<Row>(problem, staged, sums, positions.piece(k, span_depth), partials);
    }
    collect_sums<Row>(problem, partials, sums);
  });
}

const BaseProduct& prefill_product() {
  static constexpr BaseProduct kProduct{.max_tile_tokens = kMaxTileTokens,
                                        .token_granule = kTokenGranule,
                                        .column_granule = std::lcm(kPanelRows, kMaxLanes),
                                        .depth_granule = kBlockDepth,
                                        .needs_partials = true,
                                        .reads = Formats::read,
                                        .stage = stage_strips,
                                        .multiply = multiply_panels};
  static_assert(kUpOffset % kProduct.column_granule == 0);
  return kProduct;
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {
namespace {

HWY_EXPORT(prefill_product);

Offer offer(const Problem& problem, const DeviceInfo& device) {
  return offer_pipeline(HWY_DYNAMIC_DISPATCH(prefill_product)(), problem, device);
}

void run(const Problem& problem, const DeviceInfo& /*device*/, const Tiling& tiling, void* scratch,
         Stream /*stream*/) {
  run_pipeline(HWY_DYNAMIC_DISPATCH(prefill_product)(), problem, tiling, scratch);
}

}  // namespace

const Kernel kPrefill{"cpu_prefill", DeviceType::kCpu, offer, run};

}  // namespace linfuse::cpu
#endif
