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

Routing routing_of(const Problem& problem, int tile_tokens) {
  const auto tokens = static_cast<int>(problem.tokens);
  return {tokens, tile_tokens, ceil_div(tokens, tile_tokens)};
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (const char* reason = unsupported(problem, problem.tokens, device)) return refuse(reason);
  const int tile_tokens =
      std::min(narrowest_tile(problem.tokens), most_tile_tokens(has_fp8_inputs(problem.weight)));
  const Routing routing = routing_of(problem, tile_tokens);
  const int tiles = routing.tile_count * row_tiles_of(problem, tile_tokens);
  const auto most = static_cast<int>(std::clamp<std::int64_t>(
      problem.batch_invariant ? 1 : problem.k / kLeastSplitInputs, 1, kMaxSplits));
  const int splits = std::clamp(kBlocksPerSm * device.processors / tiles, 1, most);
  ScratchCarver carver;
  const Layer layer(problem, routing, 1, splits, carver);
  const Geometry geometry = geometry_of(problem, tile_tokens);
  return {.tiling = {tile_tokens, geometry.rows(), splits, tiles * splits, geometry.stages()},
          .scratch_bytes = carver.bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& tiling, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  ScratchCarver carver(scratch);
  Layer(problem, routing_of(problem, tiling.tile_tokens), 1, tiling.k_splits, carver)
      .run(device, stream);
}

}  // namespace
}  // namespace sm80

const Kernel kMma{"cuda_mma", DeviceType::kCuda, sm80::offer, sm80::run};

}  // namespace linfuse::cuda
