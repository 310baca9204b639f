#include "cuda/lora/segmented/inputs.h"

#include <algorithm>

#include "cuda/common/tensor_map.h"

namespace linfuse::cuda::lora::segmented {
namespace {

constexpr int kHopper = 90;
/// Byte offsets within a row, row numbers and tile numbers are 32-bit.
constexpr std::int64_t kMaxExtent = 1 << 29;
constexpr std::int64_t kMaxOutputs = std::int64_t{1} << 39;
/// A grid has at most 65535 rows, one for each window of tokens.
constexpr std::int64_t kMaxTokens = 1 << 23;

bool needs_copy_for_tma(const Problem& problem) {
  const bool read_in_pieces = problem.has_adapters() || Prologue::rewrites(problem.weight);
  return !can_map(problem.x, problem.k) || (read_in_pieces && problem.k % 8 != 0);
}

}  // namespace

const char* unsupported(const Problem& problem, const DeviceInfo& device) {
  if (device.capability != kHopper) return "needs compute capability 9.0";
  if (problem.x.dtype == DType::kFloat32) return "needs float16 or bfloat16";
  if (problem.k == 0) return "needs at least one input";
  if (problem.tokens > kMaxTokens || std::max(problem.k, problem.n) > kMaxExtent ||
      problem.tokens * problem.n > kMaxOutputs) {
    return "needs at most 2^23 tokens, 2^29 inputs or rows, and 2^39 outputs";
  }
  return nullptr;
}

Shrunk carve_shrunk(const Problem& problem, ScratchCarver& carver) {
  if (!problem.has_adapters()) return {};
  Shrunk shrunk{.slice_planes = ceil_div(problem.adapters.max_rank, kPlaneRanks),
                .tokens = static_cast<int>(problem.tokens)};
  const std::int64_t values =
      problem.tokens * problem.adapters.slices * shrunk.slice_planes * kPlaneRanks;
  shrunk.data = carver.take<std::uint16_t>(values);
  if (problem.x.dtype != DType::kFloat16) return shrunk;
  shrunk.spilled = carver.take<float>(values);
  shrunk.spill_flags =
      carver.take<std::uint8_t>(std::int64_t{Windows(problem).count} * kSpillFlags);
  return shrunk;
}

Inputs::Inputs(const Problem& problem, ScratchCarver& carver)
    : prologue_(problem, {.copy = needs_copy_for_tma(problem), .base = true}, carver),
      shrunk_(carve_shrunk(problem, carver)) {}

}  // namespace linfuse::cuda::lora::segmented
