#include "cuda/prefill/inputs.h"

#include <algorithm>

#include "cuda/plain/convert.h"
#include "cuda/prefill/tensor_map.h"

namespace linfuse::cuda::prefill {
namespace {

constexpr int kHopper = 90;
/// Byte offsets within a row, row numbers and tile numbers are 32-bit.
constexpr std::int64_t kMaxExtent = 1 << 29;
constexpr std::int64_t kMaxOutputs = std::int64_t{1} << 40;
/// A grid has at most 65535 rows, one for each window of tokens.
constexpr std::int64_t kMaxTokens = 1 << 23;

}  // namespace

const char* unsupported(const Problem& problem, const DeviceInfo& device) {
  if (device.capability != kHopper) return "needs compute capability 9.0";
  if (problem.x.dtype == DType::kFloat32) return "needs float16 or bfloat16";
  if (problem.k == 0) return "needs at least one input";
  if (problem.tokens > kMaxTokens || std::max(problem.k, problem.n) > kMaxExtent ||
      problem.tokens * problem.n > kMaxOutputs) {
    return "needs at most 2^23 tokens, 2^29 inputs or rows, and 2^40 outputs";
  }
  return nullptr;
}

Inputs::Inputs(const Problem& problem, ScratchCarver& carver) : base_(problem, carver) {
  const bool read_in_pieces = problem.has_adapters() || BaseInputScratch::is_needed(problem);
  if (!can_map(problem.x, problem.k) || (read_in_pieces && problem.k % 8 != 0)) {
    const std::int64_t stride = round_up(problem.k, 8);
    aligned_x_ = {carver.take<std::uint16_t>(problem.tokens * stride), stride, problem.x.dtype};
  }
  if (!problem.has_adapters()) return;
  shrunk_.slice_stride = round_up(problem.adapters.max_rank, kFactorPadding);
  shrunk_.token_stride = problem.adapters.slices * shrunk_.slice_stride;
  shrunk_.data = carver.take<std::uint16_t>(problem.tokens * shrunk_.token_stride);
}

Problem Inputs::prepare(Problem problem, bool beside_gemm, const DeviceInfo& device,
                        Stream stream) const {
  if (aligned_x_.data != nullptr) {
    copy_padded(problem.x, aligned_x_, problem.tokens, problem.k, stream);
    problem.x = aligned_x_;
  }
  problem = base_.fill(problem, stream);
  if (problem.has_adapters()) launch_shrink(problem, shrunk_, beside_gemm, device, stream);
  return problem;
}

}  // namespace linfuse::cuda::prefill
