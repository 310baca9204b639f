// What takes the place of groups.cuh where scales are in blocks. A warp then needs only two for a
// stage, so its lanes hold those of many stages, and fetch them that far ahead.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/sm90/tile.cuh"

namespace linfuse::cuda::sm90 {

class BlockCursor {
  /// Each half of the warp has one block's scales for so many stages.
  static constexpr int kHeld = 16;

 public:
  /// `warp` counts the math warps.
  __device__ __forceinline__ BlockCursor(const GemmParams& params, Header& /*header*/, int warp)
      : params_(params), warp_(warp) {}

  /// Fetches the first scales of the tile at `place`, if there is one.
  __device__ __forceinline__ void prepare(const Scheduler auto& place) {
    if (!place.has_work()) return;
    const Tile tile(params_, place.work());
    const int half = lane_index() / kHeld;
    const int row = params_.geometry.transposed() ? tile.first_row(half)
                                                  : tile.row(place_of(params_, warp_, 8 * half));
    // A block's first row stands for it, which leaves the others out of L2.
    row_ = min(row, static_cast<int>(params_.problem.n) - 1) & -kSharedScaleRows;
    stage_ = tile.first_stage;
    fetch(stage_ / kHeld * kHeld);
  }

  __device__ __forceinline__ void begin_stages() {
    if (stage_ % kHeld != 0) turn();
  }

  /// Gives `format` the scales of a thread's two rows or, if transposed, of the two boxes.
  __device__ __forceinline__ void read_stage(auto& format) {
    if (stage_ % kHeld == 0) [[unlikely]]
      turn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      format.scales[half] = __shfl_sync(kAllLanes, held_, half * kHeld + stage_ % kHeld);
    }
    ++stage_;
  }

 private:
  __device__ __forceinline__ void turn() {
    const DType dtype = params_.problem.weight.scales.dtype;
    const auto narrow = static_cast<std::uint16_t>(fetched_);
    held_ = dtype == DType::kFloat32 ? __uint_as_float(fetched_) : load_float(&narrow, dtype, 0);
    fetch((stage_ / kHeld + 1) * kHeld);
  }

  /// It keeps the bits, as converting them would wait for the load.
  __device__ __forceinline__ void fetch(unsigned first_stage) {
    const Rows& scales = params_.problem.weight.scales;
    const int stage = min(first_stage + lane_index() % kHeld, params_.k_stages - 1U);
    const std::int64_t index = row_ * scales.stride + stage;
    if (scales.dtype == DType::kFloat32) {
      fetched_ = __ldcg(static_cast<const std::uint32_t*>(scales.data) + index);
    } else {
      fetched_ = __ldcg(static_cast<const std::uint16_t*>(scales.data) + index);
    }
  }

  const GemmParams& params_;
  int warp_;
  int row_ = 0;
  unsigned stage_ = 0;
  float held_ = 0;
  std::uint32_t fetched_ = 0;
};

}  // namespace linfuse::cuda::sm90
