#include "cuda/stream/run.h"

#include <algorithm>

#include "cuda/common/tensor_map.h"
#include "cuda/formats/tuned.h"
#include "cuda/stream/params.h"

namespace linfuse::cuda::stream {
namespace {

/// Byte offsets within a row, and row numbers, are 32-bit in these kernels.
constexpr std::int64_t kMaxExtent = 1 << 29;

/// As many tiles as the blocks can take in the rounds that full ones would need.
int tile_count(const Problem& problem, const Tiling& tiling) {
  return static_cast<int>(rounds_of(problem, tiling) * tiling.workers / tiling.k_splits);
}

int windows_of(const Problem& problem) {
  return static_cast<int>(ceil_div(problem.tokens, small_batch::kWindowTokens));
}

small_batch::Products carve_products(const Problem& problem, int k_splits, ScratchCarver& carver) {
  if (!problem.has_base() || !needs_finish(problem, k_splits)) return {};
  return small_batch::Products::carve(problem, k_splits, false, carver);
}

}  // namespace

const char* unsupported(const Problem& problem, const DeviceInfo& device) {
  if (problem.x.dtype == DType::kFloat32) return "needs float16 or bfloat16";
  if (problem.k == 0) return "needs at least one input";
  if (std::max({problem.k, problem.n, problem.tokens}) > kMaxExtent) {
    return "needs tokens, K and N of at most 2^29";
  }
  if (problem.adapters.slices > small_batch::kMaxSlices) return "takes pools of at most 6 slices";
  if (small_batch::finish_min_shared_bytes(problem) > device.max_shared_bytes) {
    return "lacks the shared memory for this pool's max_rank";
  }
  return nullptr;
}

LoraScratch::LoraScratch(const Problem& problem, const DeviceInfo& device, ScratchCarver& carver,
                         bool with_base)
    : prologue_(problem, {.copy = needs_aligning(problem), .base = with_base}, carver) {
  if (!problem.has_adapters()) return;
  const int windows = windows_of(problem);
  const auto stages = static_cast<int>(ceil_div(problem.k, kShrink.row_bytes() / 2));
  shrunk_ = {
      .max_units = problem.adapters.slices * ceil_div(problem.adapters.max_rank, lora::kUnitRanks),
      .max_chunks = std::min(ceil_div(small_batch::kMaxChunks, windows), stages),
      .blocks = ceil_div(device.processors, windows),
      .k_stages = stages};
  shrunk_.data = carver.take<float>(shrunk_.offset(problem.tokens, 0));
}

void shrink_and_finish(const Problem& problem, const DeviceInfo& device, const LoraScratch& scratch,
                       const small_batch::Products& products, Stream stream) {
  // After a base product, an early finish kernel measures 1 to 2% slower.
  const GoSignal go = problem.has_base() ? GoSignal{} : GoSignal::make();
  StreamParams params{.problem = scratch.prologue().run(problem, stream),
                      .k_splits = 1,
                      .shrunk = scratch.shrunk(),
                      .go = go};
  params.problem.weight = {};
  constexpr Geometry kAny = deep(8, kDeepRows);  // there are no tiles of W
  params.shared = plan_shared(params.problem, device, kAny, {});
  launch_stream(params, kAny, dim3(windows_of(problem), params.shrunk.blocks), stream);
  small_batch::launch_finish(problem, products, scratch.shrunk(), go, device,
                             finish_shared_bytes(device, kWide), stream);
}

std::size_t scratch_bytes(const Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  ScratchCarver carver;
  const LoraScratch lora(problem, device, carver, true);
  carve_products(problem, tiling.k_splits, carver);
  return carver.bytes();
}

void run(const Problem& problem, const DeviceInfo& device, Geometry geometry, const Tiling& tiling,
         void* scratch, Stream stream) {
  ScratchCarver carver(scratch);
  const LoraScratch lora(problem, device, carver, true);
  StreamParams params{.problem = lora.prologue().run(problem, stream),
                      .shared = plan_shared(problem, device, geometry, tiling),
                      .tiles = TileSplit::evenly(problem, pairs_rows(problem, tiling.k_splits),
                                                 tile_count(problem, tiling)),
                      .k_splits = tiling.k_splits,
                      .split_stages = ceil_div(k_stages(problem, geometry), tiling.k_splits),
                      .row_bytes = weight_row_bytes(problem),
                      .input_bytes = round_up(input_row_bytes(problem), 16),
                      .tables = tables_of(problem, geometry),
                      .products = carve_products(problem, tiling.k_splits, carver),
                      .shrunk = lora.shrunk()};
  if (loads_by_tma(problem, device, tiling.k_splits)) {
    params.by_tma = true;
    params.weights = map_of(rows_of_part(problem, 0), {problem.n, params.row_bytes},
                            {TileSplit::kRowStep, kPanelBytes});
  }
  launch_stream(params, geometry, dim3(1, tiling.workers), stream);
  if (needs_finish(problem, tiling.k_splits))
    small_batch::launch_finish(problem, params.products, params.shrunk, {}, device,
                               finish_shared_bytes(device, geometry), stream);
}

}  // namespace linfuse::cuda::stream
