// The kernel for a few tokens, where reading W is what takes the time. x is staged row by row, and
// each thread streams its own rows of W past it.
#include <array>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/pipeline.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlockTokens = 16;

float* staged_row(const StagedInputs& staged, std::int64_t token) {
  return staged.data + (token - staged.tokens.begin) * staged.depth;
}

void stage_rows(const Problem& problem, const StagedInputs& staged, Range tokens, Range inputs) {
  Formats::with_format_of(problem, [&]<class Row>() HWY_ATTR {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      stage_token<Row>(staged, token, inputs, staged_row(staged, token) + inputs.begin);
    }
  });
}

void multiply_rows(const Problem& problem, const StagedInputs& staged, const Sums& sums,
                   float* /*partials*/) {
  std::array<DotToken<float>, kBlockTokens> tokens;
  std::size_t count = 0;
  for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; ++token) {
    tokens[count++] = {DenseRow<float>(staged_row(staged, token)), sums.of(token)};
  }
  Formats::with_format_of(problem, [&]<class Row>() HWY_ATTR {
    dot_rows<Row, float>(problem.weight, sums.rows, staged.inputs, {tokens.data(), count});
  });
}

const BaseProduct& decode_product() {
  static constexpr BaseProduct kProduct{.max_tile_tokens = kBlockTokens,
                                        .token_granule = 1,
                                        .column_granule = kMaxLanes,
                                        .depth_granule = kBlockInputs,
                                        .needs_partials = false,
                                        .reads = Formats::read,
                                        .stage = stage_rows,
                                        .multiply = multiply_rows};
  return kProduct;
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {
namespace {

HWY_EXPORT(decode_product);

Offer offer(const Problem& problem, const DeviceInfo& device) {
  return offer_pipeline(HWY_DYNAMIC_DISPATCH(decode_product)(), problem, device);
}

void run(const Problem& problem, const DeviceInfo& /*device*/, const Tiling& tiling, void* scratch,
         Stream /*stream*/) {
  run_pipeline(HWY_DYNAMIC_DISPATCH(decode_product)(), problem, tiling, scratch);
}

}  // namespace

const Kernel kDecode{"cpu_decode", DeviceType::kCpu, offer, run};

}  // namespace linfuse::cpu
#endif
