// From a warpgroup's sums to the output: the other parts of a split K, activation, gate, residual
// and the one rounding.
#pragma once

#include "core/activation.h"
#include "cuda/common/float4.cuh"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/ptx/transpose.cuh"
#include "cuda/sm90/mainloop.cuh"

namespace linfuse::cuda::sm90 {

template <class T, int kMaxTokens, int kStagedTokens>
class Output {
  static constexpr int kSteps = kMaxTokens / kTokenStep;

 public:
  /// `warp` counts the math warps.
  __device__ __forceinline__ Output(const GemmParams& params, Header& header, int warp)
      : params_(params), header_(header), warp_(warp) {}

  __device__ __forceinline__ void write(Sums<kMaxTokens>& sums, const Tile& tile) {
    steps_ = ceil_div<unsigned>(tile.tokens, kTokenStep);
    if (params_.geometry.splits_k()) {
      send_others_sums(sums);
      if (first_step() >= end_step()) return;
      add_received_sums(sums);
    }
    activate_all(sums);
    if (params_.plain_output) {
      write_floats(sums, tile);
    } else if (!params_.boxed_output) {
      write_elements(sums, tile);
    } else if (params_.problem.gated()) {
      write_boxes<1>(sums, tile);
    } else {
      write_boxes<2>(sums, tile);
    }
  }

  /// The staging area must outlive the copies out of it.
  __device__ __forceinline__ void drain() const {
    if (elect_one()) wait_for_stored_boxes();
  }

 private:
  /// Each block of the cluster finishes some of the tokens. Such a cluster has only one tile.
  __device__ __forceinline__ void send_others_sums(const Sums<kMaxTokens>& sums) const {
    const int rank = rank_in_cluster();
    const SharedAddress barrier = shared_address(&header_.sums_landed[warpgroup()]);
    cluster_wait();  // for the other blocks to have set up their barriers
#pragma unroll 1
    for (int next = rank + 1; next < rank + params_.geometry.k_splits; ++next) {
      // In a circle, so that no two blocks send to the same one at a time.
      const int owner = next < params_.geometry.k_splits ? next : next - params_.geometry.k_splits;
      const int first = owner * params_.finished_steps;
      const SharedAddress there = in_block(owner, received(rank < owner ? rank : rank - 1, first));
      const SharedAddress landed = in_block(owner, barrier);
      for_each_eight(first, end_of(first),
                     [&](int i) { send(there + i * kStepSumBytes / 2, sums[i], landed); });
    }
  }

  __device__ __forceinline__ void add_received_sums(Sums<kMaxTokens>& sums) const {
    const int parts = params_.geometry.k_splits - 1;
    const Barrier landed(header_.sums_landed[warpgroup()]);
    if (warp_ % 4 == 0 && elect_one()) {
      arrive_expecting(landed, parts * (end_step() - first_step()) * kStepSumBytes);
    }
    landed.wait(0);  // for the same warpgroup of the other blocks
    const int before = fold_earlier_parts();
#pragma unroll 1
    for (int part = before; part < parts; ++part) {
      const SharedAddress theirs = received(part, first_step());
      for_each_eight(first_step(), end_step(), [&](int i) {
        const Float4 other = Float4::at(&shared_at<float>(theirs + i * kStepSumBytes / 2));
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i][j] += other[j];
      });
    }
    if (params_.problem.residual.data != nullptr) fence_async_proxy();
    sync_warpgroup();  // no warp still reads what the residual or the results will replace
  }

  /// Adds up the parts of K before this block's into the last of them, and returns which that is.
  /// Every block then sums in the same order, so equal tokens get equal bits.
  __device__ __forceinline__ int fold_earlier_parts() const {
    const int last = max(rank_in_cluster() - 1, 0);
    const int part_bytes = params_.finished_steps * kStepSumBytes;
#pragma unroll 1
    for (int eight = 0; eight < 2 * params_.finished_steps * last; ++eight) {
      const SharedAddress earlier = received(0, 0) + eight * kStepSumBytes / 2;
      auto* later = static_cast<float*>(__cvta_shared_to_generic(earlier + part_bytes));
      Float4 sum = Float4::at(&shared_at<float>(earlier));
      sum += Float4::at(later);
      sum.store(later);
    }
    return last;
  }

  /// Where this thread's sums of step 0 would lie, in a block that finishes those from `first` on.
  [[nodiscard]] __device__ __forceinline__ SharedAddress received(int part, int first) const {
    return staging() + (part * params_.finished_steps - first) * kStepSumBytes +
           threadIdx.x % kWarpgroupThreads * 16;
  }

  /// A gated result takes the place of its gate.
  __device__ __forceinline__ void activate_all(Sums<kMaxTokens>& sums) const {
    const bool gated = params_.problem.gated();
    const Swiglu& swiglu = params_.problem.swiglu;
    if (params_.clamps) {
#pragma unroll
      for (auto& four : sums) {
        apply_clamps(swiglu, four[0], four[2]);
        apply_clamps(swiglu, four[1], four[3]);
      }
    }
    with_activation(params_.problem.activation, [&](Activation known) {
      const auto to_row = [&](int first) {
#pragma unroll
        for (int i = 0; i < kMaxTokens / 8; ++i) {
          if (i % 8 == 0 && i >= 2 * steps_) break;
          sums[i][first] = activate(known, sums[i][first], swiglu.alpha);
          sums[i][first + 1] = activate(known, sums[i][first + 1], swiglu.alpha);
        }
      };
      to_row(0);
      if (!gated) to_row(2);
    });
    if (!gated) return;
#pragma unroll
    for (auto& four : sums) {
      four[0] = linfuse::combine(four[0], four[2]);
      four[1] = linfuse::combine(four[1], four[3]);
    }
  }

  /// Transposes the results into boxes of 16 tokens, which TMA writes while the next
  /// tile is multiplied. A thread has results in `kRows` rows of W.
  template <int kRows>
  __device__ __forceinline__ void write_boxes(Sums<kMaxTokens>& sums, const Tile& tile) {
    constexpr int kRowBytes = kRows * kWarpgroupRows;
    constexpr int kBoxBytes = kTokenStep * kRowBytes;
    constexpr int kPassSteps = kStagedTokens / kTokenStep * 2 / kRows;
    const int lane = lane_index();
    const int mine = swizzled<kRowBytes>(lane % 16, warp_ % 4 * kRows + lane / 16 % kRows);
    const int column = tile.first_column(4 * warpgroup());
    const bool has_residual = params_.problem.residual.data != nullptr;
    const Barrier landed(header_.residual_landed[warpgroup()]);

#pragma unroll
    for (int pass = 0; pass < kSteps; pass += kPassSteps) {
      const int first = max(first_step(), pass);
      const int end = min(end_step(), pass + kPassSteps);
      if (first >= end) continue;
      const SharedAddress boxes = staging() - first * kBoxBytes;
      // A copy is slow to start, so each warp has every fourth box.
      const auto for_own_boxes = [&](const auto& visit) {
#pragma unroll 1
        for (int step = first + warp_ % 4; step < end; step += 4) {
          visit(tile.first_token + step * kTokenStep, boxes + step * kBoxBytes);
        }
      };
      const auto for_each_step = [&](const auto& visit) {
#pragma unroll
        for (int step = pass; step < pass + kPassSteps && step < kSteps; ++step) {
          if (step >= first && step < end) visit(step, boxes + step * kBoxBytes + mine);
        }
      };

      if (passes_ > 0 && elect_one()) wait_for_stored_boxes();
      if (has_residual && elect_one()) {
        arrive_expecting(landed, (end - first + 3 - warp_ % 4) / 4 * kBoxBytes);
        for_own_boxes([&](int token, SharedAddress box) {
          load_box(box, params_.residual, token, column, landed);
        });
      }
      if (passes_ > 0) sync_warpgroup();  // all wait for the last boxes to leave
      if (has_residual) {
        landed.wait(passes_ % 2);
        for_each_step([&](int step, SharedAddress row) { add_box<kRows>(sums, step, row); });
      }
      for_each_step([&](int step, SharedAddress row) { fill_box<kRows>(sums, step, row); });
      fence_async_proxy();
      sync_warpgroup();  // each box waits for every warp's results
      if (elect_one()) {
        for_own_boxes(
            [&](int token, SharedAddress box) { store_box(params_.out, token, column, box); });
      }
      ++passes_;
    }
  }

  template <int kRows>
  __device__ __forceinline__ static void add_box(Sums<kMaxTokens>& sums, int step,
                                                 SharedAddress row) {
    std::uint32_t pairs[2 * kRows];
    load_transposed(pairs, row);
#pragma unroll
    for (int m = 0; m < 2 * kRows; ++m) {
      const float2 residual = unpack_pair<T>(pairs[m]);
      sums[2 * step + m % 2][m / 2 * 2] += residual.x;
      sums[2 * step + m % 2][m / 2 * 2 + 1] += residual.y;
    }
  }

  template <int kRows>
  __device__ __forceinline__ static void fill_box(const Sums<kMaxTokens>& sums, int step,
                                                  SharedAddress row) {
    std::uint32_t pairs[2 * kRows];
#pragma unroll
    for (int m = 0; m < 2 * kRows; ++m) {
      const float(&four)[4] = sums[2 * step + m % 2];
      pairs[m] = pack_pair<T>(four[m / 2 * 2], four[m / 2 * 2 + 1]);
    }
    store_transposed(row, pairs);
  }

  /// Eight lanes fill a sector.
  __device__ __forceinline__ void write_floats(const Sums<kMaxTokens>& sums,
                                               const Tile& tile) const {
    const Problem& problem = params_.problem;
    const int column = tile.first_column(warp_) + lane_index() / 4;
    const int columns_left = static_cast<int>(problem.n) - column;
    const int token = tile.first_token + lane_index() % 4 * 2;
    const int tokens_left =
        min(tile.first_token + tile.tokens, static_cast<int>(problem.tokens)) - token;
    const auto stride = static_cast<int>(problem.out.stride);
    float* first = static_cast<float*>(problem.out.data) + std::int64_t{token} * stride + column;
    for_each_eight(first_step(), end_step(), [&](int eight) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (8 * eight + i % 2 < tokens_left && i / 2 * 8 < columns_left) {
          first[std::int64_t{8 * eight + i % 2} * stride + i / 2 * 8] = sums[eight][i];
        }
      }
    });
  }

  /// For any type and alignment. Each thread parks some sums in the staging area, where a rolled
  /// loop can index them.
  __device__ __forceinline__ void write_elements(const Sums<kMaxTokens>& sums,
                                                 const Tile& tile) const {
    const Problem& problem = params_.problem;
    float* parked =
        static_cast<float*>(__cvta_shared_to_generic(staging())) + threadIdx.x % kWarpgroupThreads;
    const int first_column = tile.first_column(warp_) + lane_index() / 4;
#pragma unroll 1
    for (int step = first_step(); step < end_step(); ++step) {
#pragma unroll
      for (int i = 0; i < 8 * kSteps; ++i) {
        if (i / 8 == step) parked[i % 8 * kWarpgroupThreads] = sums[i / 4][i % 4];
      }
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const int token =
            tile.first_token + step * kTokenStep + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        const bool lower = i % 4 >= 2;
        const int column = first_column + (lower ? 8 : 0);
        if (token >= problem.tokens || column >= problem.columns() || (lower && problem.gated())) {
          continue;
        }
        float value = parked[i * kWarpgroupThreads];
        if (problem.residual.data != nullptr) value += problem.residual.load(token, column);
        problem.out.store(token, column, value);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_eight(int first, int end, const Visit& visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < first || step >= end) continue;
      visit(2 * step);
      visit(2 * step + 1);
    }
  }

  /// The steps of tokens that this block finishes.
  [[nodiscard]] __device__ __forceinline__ int first_step() const {
    return split_index(params_.geometry) * params_.finished_steps;
  }
  [[nodiscard]] __device__ __forceinline__ int end_step() const { return end_of(first_step()); }
  [[nodiscard]] __device__ __forceinline__ int end_of(int first) const {
    return min(first + params_.finished_steps, steps_);
  }

  [[nodiscard]] __device__ __forceinline__ SharedAddress staging() const {
    return shared_address(&header_) + params_.staging_offset + warpgroup() * params_.staging_bytes;
  }

  [[nodiscard]] __device__ __forceinline__ int warpgroup() const { return warp_ >> 2; }
  __device__ __forceinline__ void sync_warpgroup() const {
    sync_threads(2 + warpgroup(), kWarpgroupThreads);
  }

  const GemmParams& params_;
  Header& header_;
  int warp_;
  int steps_ = 0;        ///< of tokens, in the tile
  unsigned passes_ = 0;  ///< through the staging area, so far
};

}  // namespace linfuse::cuda::sm90
