// The expand of `add_lora`. A row of blocks serves each window of tokens. A block groups them by id
// between its barriers; then each warp works alone. It prefetches B and y, waits for the shrink
// (PDL), and multiplies straight from global memory.
#include "adapters/adjustment.h"
#include "cuda/common/runtime.h"
#include "cuda/lora/segmented/expand.cuh"

namespace linfuse::cuda::lora::segmented {
namespace {

constexpr int kBlocksPerProcessor = 2;
/// A second block starts only after the shrink, which a shorter call cannot make up for.
constexpr std::int64_t kLongCallOutputs = 3 << 20;

/// The window's blocks together, without tensor cores.
__device__ __forceinline__ void expand_by_element(const ExpandParams& params) {
  const Problem& problem = params.problem;
  const int first = first_token_of(params.windows);
#pragma unroll 1
  for (int token = first; token < first + params.windows.tokens; ++token) {
    const int id = id_of(problem, token);
    if (id == kNoAdapter) continue;
#pragma unroll 1
    for (int row = blockIdx.x * blockDim.x + threadIdx.x; row < problem.n;
         row += gridDim.x * blockDim.x) {
      float sum = NAN;
      if (is_loaded(problem.adapters, id)) {
        const float product =
            scalar_product<false>(problem.adapters, params.shrunk, id, token, row);
        sum = adjusted_sum(problem, adjustment_of(problem, id, row), token, row, product);
      }
      problem.out.store(token, row, problem.out.load(token, row) + sum);
    }
  }
}

/// The predecessor is the shrink, which has done the waiting for the caller's tensors.
template <class T>
__global__ void __launch_bounds__(kWindowTokens, kBlocksPerProcessor)
    expand_kernel(const __grid_constant__ ExpandParams params) {
  __shared__ Routing routing;
  __shared__ Router router;
  const AdapterData& adapters = params.problem.adapters;
  release_successor();
  const int id = id_of_thread(params.problem, params.windows);
  router.clear();
  __syncthreads();
  router.route(routing, id, kExpandSegmentShift, [](int /*id*/) {});

  // Warps take equal shares of all segments' chunks. Those of a block tend to get the same columns
  // of different segments, which share B in L1 if they share an adapter.
  const unsigned chunks = ceil_div(static_cast<int>(params.problem.n), kChunkColumns);
  const unsigned total = chunks * routing.segment_count;
  const unsigned share = ceil_div(total, gridDim.x * kWindowWarps);
  const unsigned first = min((warp_index() * gridDim.x + blockIdx.x) * share, total);
  int left = min(share, total - first);
  int begin = first % chunks * kChunkColumns;
  for (const Segment* segment = routing.segments + first / chunks; left > 0; ++segment, begin = 0) {
    const int count = min(left, static_cast<int>(chunks) - begin / kChunkColumns);
    const int end = begin + count * kChunkColumns;
    left -= count;
    for (int slice = 0; slice < adapters.slices; ++slice) {
      const SliceRows rows(adapters, slice);
      if (rows.end <= begin || rows.begin >= end) continue;
      ExpandRun<T>(params, routing, *segment, slice, rows)
          .run(max(begin, rows.begin), min(end, rows.end));
    }
  }
  wait_for_predecessor();  // even with nothing to do, or the call could end before its shrink
  if (window_has_spilled<T>(params)) expand_by_element(params);
}

}  // namespace

void launch_expand(const Problem& problem, const Shrunk& shrunk, const DeviceInfo& device,
                   Stream stream) {
  ExpandParams params{problem, shrunk, Windows(problem),
                      problem.out.dtype == problem.x.dtype && problem.out.aligned_to(16)};
  const int windows = params.windows.count;
  const int per_processor = problem.tokens * problem.n < kLongCallOutputs ? 1 : kBlocksPerProcessor;
  const int blocks = std::max(per_processor * device.processors / windows, 1);
  launch(problem.x.dtype == DType::kFloat16 ? expand_kernel<Half> : expand_kernel<BFloat16>,
         {dim3(blocks, windows), kWindowTokens, 0, true}, params, stream);
}

}  // namespace linfuse::cuda::lora::segmented
