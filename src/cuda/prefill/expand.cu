// The expand of `add_lora`. A warp's task is one group of tokens and 64 columns, which go from
// global memory straight to fragments: the tokens are the 16-row operand, and columns and ranks are
// permuted so that a thread's are neighbours.
#include "cuda/prefill/routing.cuh"
#include "cuda/prefill/shrunk.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"

namespace linfuse::cuda::prefill {
namespace {

constexpr int kGroupShift = 4;
constexpr int kTaskColumns = 64;
constexpr int kBlocksPerProcessor = 2;

struct ExpandParams {
  Problem problem;
  Shrunk shrunk;
  /// Whether the output is of x's type, in whole and aligned vectors of 8.
  bool vectors;
};

template <class T>
class Task {
  static constexpr int kTiles = kTaskColumns / 8;
  static constexpr int kVectors = kTaskColumns / 32;

 public:
  __device__ __forceinline__ Task(const ExpandParams& params, const Routing& routing, Group group,
                                  int first_column)
      : params_(params), id_(group.id), first_column_(first_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int member = lane_index() / 4 + 8 * half;
      tokens_[half] = member < group.count
                          ? static_cast<int>(blockIdx.y) * kWindowTokens + routing.tokens[group.first + member]
                          : -1;
    }
  }

  __device__ __forceinline__ void prefetch() const {
    if (lane_index() % 4 == 0 && params_.vectors) {
#pragma unroll
      for (const int token : tokens_) {
        if (token >= 0) prefetch_to_l2(vector_at(token, 0));
      }
    }
    for_each_slice([&](int /*slice*/, const SliceRows& rows, const SliceEntry& entry) {
      const int row = first_column_ + lane_index() % 8 * 8;
      if (entry.b == nullptr || !rows.has(row)) return;
      for (int plane = lane_index() / 8; plane * kPlaneRanks < entry.rank; plane += 4) {
        prefetch_to_l2(rows.in_plane(entry.b, plane, row));
      }
    });
  }

  template <bool kWhole>
  __device__ __forceinline__ void run() {
    uint4 before[2][kVectors];
    if constexpr (kWhole) {
      for_each_vector([&](int half, int v) { before[half][v] = *vector_at(tokens_[half], v); });
    }
    for_each_slice([&](int slice, const SliceRows& rows, const SliceEntry& entry) {
      multiply(slice, rows, entry);
    });
    for_each_vector([&](int half, int v) {
      if constexpr (kWhole) {
        const auto add = [&](std::uint32_t pair, int tile) {
          const float2 old = unpack_pair<T>(pair);
          const float(&four)[4] = sums_[4 * v + tile];
          return pack_pair<T>(old.x + four[2 * half], old.y + four[2 * half + 1]);
        };
        const uint4 old = before[half][v];
        *vector_at(tokens_[half], v) = {add(old.x, 0), add(old.y, 1), add(old.z, 2), add(old.w, 3)};
      } else {
        const Rows& out = params_.problem.out;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int column = column_of(v) + i;
          if (column >= params_.problem.n) break;
          const float sum = sums_[4 * v + i / 2][2 * half + i % 2];
          out.store(tokens_[half], column, out.load(tokens_[half], column) + sum);
        }
      }
    });
  }

 private:
  __device__ __forceinline__ void multiply(int slice, const SliceRows& rows,
                                           const SliceEntry& entry) {
    // Column c of tile i is the task's 32 (i / 4) + 8 (c / 2) + 2 (i % 4) + c % 2.
    const int first_row = first_column_ + lane_index() / 8 * 8 + lane_index() / 4 % 2;
    const bool inside = rows.has(first_column_) && rows.has(first_column_ + kTaskColumns - 1);
#pragma unroll 1
    for (int first = 0; first < entry.rank; first += 16) {
      const int rank = first + lane_index() % 4 * 4;
      const bool has_plane = rank / kPlaneRanks * kPlaneRanks < entry.rank;
      const auto* source = reinterpret_cast<const uint2*>(
          rows.in_plane(entry.b, rank / kPlaneRanks, first_row) + rank % kPlaneRanks * 2);
      uint2 b[kTiles] = {};
      uint2 shrunk[2] = {};
      if (has_plane && entry.b != nullptr) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          const int row = i / 4 * 32 + i % 4 * 2;
          if (inside || rows.has(first_row + row)) b[i] = __ldg(source + 2 * row);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (has_plane && tokens_[half] >= 0) {
          shrunk[half] =
              *reinterpret_cast<const uint2*>(params_.shrunk.at(tokens_[half], slice, rank));
        }
      }
      const std::uint32_t a[4] = {shrunk[0].x, shrunk[1].x, shrunk[0].y, shrunk[1].y};
#pragma unroll
      for (int i = 0; i < kTiles; ++i) mma<T>(sums_[i], a, b[i].x, b[i].y);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_slice(const Visit& visit) const {
    const AdapterData& adapters = params_.problem.adapters;
#pragma unroll 1
    for (int slice = 0; slice < adapters.slices; ++slice) {
      const SliceRows rows(adapters, slice);
      if (rows.end <= first_column_) continue;
      visit(slice, rows, entry_of(adapters, id_, slice));
      if (rows.end >= first_column_ + kTaskColumns) break;
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      if (tokens_[i / kVectors] >= 0 && column_of(i % kVectors) < static_cast<int>(params_.problem.n)) {
        visit(i / kVectors, i % kVectors);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ int column_of(int vector) const {
    return first_column_ + 32 * vector + lane_index() % 4 * 8;
  }
  [[nodiscard]] __device__ __forceinline__ uint4* vector_at(int token, int vector) const {
    const Rows& out = params_.problem.out;
    return reinterpret_cast<uint4*>(static_cast<T*>(out.data) + token * out.stride + column_of(0)) +
           4 * vector;
  }

  const ExpandParams& params_;
  int id_;
  int first_column_;
  int tokens_[2];  ///< of rows g and g + 8, or -1
  float sums_[kTiles][4] = {};
};

template <class T, bool kWhole>
__global__ void __launch_bounds__(kWindowTokens, kWhole ? kBlocksPerProcessor : 1)
    expand_kernel(const __grid_constant__ ExpandParams params) {
  if constexpr (kHasWgmma) {
    __shared__ Routing routing;
    __shared__ Router router;
    const Problem& problem = params.problem;
    release_successor();
    const int id = id_of(problem, std::int64_t{blockIdx.y} * kWindowTokens + threadIdx.x);
    router.clear(routing);
    __syncthreads();
    router.route(routing, problem.adapters, id, kGroupShift);

    // Neighbouring warps take neighbouring columns.
    const unsigned chunks = ceil_div(static_cast<int>(problem.n), kTaskColumns);
    const unsigned warps = gridDim.x * kWindowWarps;
    const auto for_each_task = [&](int limit, const auto& visit) {
      const unsigned first = blockIdx.x * kWindowWarps + warp_index();
      const unsigned group_step = warps / chunks;
      const unsigned chunk_step = warps % chunks;
      unsigned chunk = first % chunks;
#pragma unroll 1
      for (int group = first / chunks; group < routing.group_count && limit > 0; --limit) {
        visit(Task<T>(params, routing, routing.groups[group], chunk * kTaskColumns));
        chunk += chunk_step;
        group += group_step + (chunk >= chunks ? 1 : 0);
        chunk -= chunk >= chunks ? chunks : 0;
      }
    };
    for_each_task(4, [](const Task<T>& task) { task.prefetch(); });
    wait_for_predecessor();
    for_each_task(INT_MAX, [](Task<T> task) { task.template run<kWhole>(); });
  }
}

}  // namespace

void launch_expand(const Problem& problem, const Shrunk& shrunk, const DeviceInfo& device,
                   Stream stream) {
  ExpandParams params{problem, shrunk};
  params.vectors =
      problem.out.dtype == problem.x.dtype && problem.out.aligned_to(16) && problem.n % 8 == 0;
  const auto windows = static_cast<int>(ceil_div(problem.tokens, kWindowTokens));
  int per_processor = windows > 1 ? kBlocksPerProcessor : 2;
  const int blocks = std::max(per_processor * device.processors / windows, 1);
  const bool half = problem.x.dtype == DType::kFloat16;
  const auto kernel = params.vectors
                          ? (half ? expand_kernel<Half, true> : expand_kernel<BFloat16, true>)
                          : (half ? expand_kernel<Half, false> : expand_kernel<BFloat16, false>);
  launch(kernel, {dim3(blocks, windows), kWindowTokens, 0, true}, params, stream);
}

}  // namespace linfuse::cuda::prefill
