// `linear` on the mma kernel.
#include "cuda/common/kernels.h"
#include "cuda/sm80/layer.h"

namespace linfuse::cuda {
namespace sm80 {
namespace {

constexpr int kBlocksPerSm = 2;
constexpr int kMaxSplits = 8;
/// A shorter split spends more on its sums than on its products.
constexpr int kLeastSplitInputs = 512;
/// Up to this length of a split, narrower tiles with half as many splits are quicker.
constexpr int kShortSplitInputs = 2048;

int splits_of(const Problem& problem, int shape, const DeviceInfo& device) {
  const Geometry geometry = geometry_of(problem, shape);
  const std::int64_t tiles =
      ceil_div(problem.tokens, geometry.shape.tokens) * ceil_div(problem.n, geometry.rows());
  const std::int64_t most = std::clamp<std::int64_t>(
      problem.batch_invariant ? 1 : problem.k / kLeastSplitInputs, 1, kMaxSplits);
  const std::int64_t wanted =
      std::clamp<std::int64_t>(kBlocksPerSm * device.processors / tiles, 1, most);
  // No split may be empty.
  const int stages = ceil_div(input_row_bytes(problem), geometry.input_bytes());
  return static_cast<int>(ceil_div(stages, ceil_div<std::int64_t>(stages, wanted)));
}

Layer layer_of(const Problem& problem, const DeviceInfo& device, ScratchCarver& carver) {
  int shape = shape_for(problem.tokens, has_fp8_inputs(problem.weight));
  int splits = splits_of(problem, shape, device);
  if (kShapes[shape].tokens == kMaxTileTokens && splits > 1 &&
      problem.k / splits <= kShortSplitInputs) {
    splits = splits_of(problem, --shape, device);
  }
  const auto tokens = static_cast<int>(problem.tokens);
  const Pairs pairs{tokens, kShapes[shape].tokens, ceil_div(tokens, kShapes[shape].tokens)};
  return {problem, pairs, {shape, splits, pairs.tile_count}, device, carver};
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = unsupported(problem, problem.tokens, device)) return refuse(reason);
  ScratchCarver carver;
  const Tiling tiling = layer_of(problem, device, carver).tiling();
  return {.tiling = tiling, .scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& /*tiling*/, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  layer_of(problem, device, carver).run(device, stream);
}

}  // namespace
}  // namespace sm80

const Kernel kMma{"cuda_mma", DeviceType::kCuda, sm80::offer, sm80::run};

}  // namespace linfuse::cuda
