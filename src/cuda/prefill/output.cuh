// From a warpgroup's sums to the output: the other parts of a split K, activation, gate, residual
// and the one rounding.
#pragma once

#include "core/activation.h"
#include "cuda/float4.cuh"
#include "cuda/prefill/mainloop.cuh"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/ptx/transpose.cuh"

namespace linfuse::cuda::prefill {

template <class T, int kMaxTokens>
class Output {
  static constexpr int kSteps = kMaxTokens / kTokenStep;

 public:
  /// `warp` counts the math warps.
  __device__ __forceinline__ Output(const GemmParams& params, Header& header, int warp)
      : params_(params), header_(header), warp_(warp) {}

  __device__ __forceinline__ void write(Sums<kMaxTokens>& sums, const Tile& tile) {
    if (params_.geometry.splits_k() && !join_splits(sums)) return;
    activate_all(sums);
    if (!params_.boxed_output) {
      write_elements(sums, tile);
    } else if (params_.problem.gated()) {
      write_boxes<1>(sums, tile);
    } else {
      write_boxes<2>(sums, tile);
    }
  }

  /// The staging area must outlive the copies out of it.
  __device__ __forceinline__ void drain() const {
    if (leads()) wait_for_stored_boxes();
  }

 private:
  /// Returns whether this block finishes the warpgroup's rows. Such a cluster has only one tile.
  __device__ __forceinline__ bool join_splits(Sums<kMaxTokens>& sums) const {
    const Geometry& geometry = params_.geometry;
    const Barrier landed(header_.sums_landed[group()]);
    const SharedAddress mine = staging() + threadIdx.x % kGroupThreads * 16;
    const int part_bytes = kGroupRows * 4 * geometry.tokens;
    const int owner = group() - area() * geometry.k_splits;
    const int rank = rank_in_cluster();
    cluster_wait();  // for the other blocks to have set up their barriers
    if (owner != rank) {
      const SharedAddress there =
          in_block(owner, mine + (rank < owner ? rank : rank - 1) * part_bytes);
      const SharedAddress barrier = in_block(owner, landed.address());
      for_each_eight([&](int i) { send(there + i * 16 * kGroupThreads, sums[i], barrier); });
      return false;
    }
    if (leads()) arrive_expecting(landed, geometry.staging_bytes());
    landed.wait(0);  // for the same warpgroup of the other blocks
#pragma unroll 1
    for (int part = 0; part < geometry.k_splits - 1; ++part) {
      const auto* theirs =
          static_cast<const float*>(__cvta_shared_to_generic(mine + part * part_bytes));
      for_each_eight([&](int i) {
        const Float4 other = Float4::at(theirs + i * 4 * kGroupThreads);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i][j] += other[j];
      });
    }
    fence_async_proxy();
    sync_group();  // no warp still reads what the residual or the results will replace
    return true;
  }

  /// A gated result takes the place of its gate.
  __device__ __forceinline__ void activate_all(Sums<kMaxTokens>& sums) const {
    const bool gated = params_.problem.gated();
    const auto apply = [&](Activation known) {
      const auto to_row = [&](int first) {
#pragma unroll
        for (int i = 0; i < kMaxTokens / 8; ++i) {
          if (i % 8 == 0 && 8 * i >= params_.geometry.tokens) break;
          sums[i][first] = activate(known, sums[i][first]);
          sums[i][first + 1] = activate(known, sums[i][first + 1]);
        }
      };
      to_row(0);
      if (!gated) to_row(2);
    };
    const Activation activation = params_.problem.activation;
    if (activation == Activation::kSilu) apply(Activation::kSilu);
    if (activation == Activation::kRelu) apply(Activation::kRelu);
    if (activation == Activation::kGelu) apply(Activation::kGelu);
    if (activation == Activation::kGeluTanh) apply(Activation::kGeluTanh);
    if (!gated) return;
#pragma unroll
    for (auto& four : sums) {
      four[0] *= four[2];
      four[1] *= four[3];
    }
  }

  /// Transposes the results into boxes of 16 tokens, which the copy engine writes while the next
  /// tile is multiplied. A thread has results in `kRows` rows of W.
  template <int kRows>
  __device__ __forceinline__ void write_boxes(Sums<kMaxTokens>& sums, const Tile& tile) {
    constexpr int kRowBytes = kRows * kGroupRows;
    constexpr int kBoxBytes = kTokenStep * kRowBytes;
    constexpr int kPassSteps = kNarrowTokens / kTokenStep * 2 / kRows;
    const int lane = lane_index();
    const SharedAddress mine =
        staging() + swizzled<kRowBytes>(lane % 16, warp_ % 4 * kRows + lane / 16 % kRows);
    const int column = tile.first_column(4 * group());
    const bool has_residual = params_.problem.residual.data != nullptr;

#pragma unroll
    for (int first = 0; first < kSteps; first += kPassSteps) {
      const int steps = min(params_.geometry.tokens / kTokenStep - first, kPassSteps);
      const auto for_each_box = [&](const auto& visit) {
#pragma unroll 1
        for (int i = 0; i < steps; ++i) {
          visit(tile.first_token + (first + i) * kTokenStep, staging() + i * kBoxBytes);
        }
      };
      const Barrier landed(header_.residual_landed[group()]);
      if (leads()) {
        wait_for_stored_boxes();
        if (has_residual) {
          arrive_expecting(landed, steps * kBoxBytes);
          for_each_box([&](int token, SharedAddress box) {
            load_box(box, params_.residual, token, column, landed);
          });
        }
      }
      sync_group();  // all wait for the leader to see the last boxes leave
      if (has_residual) {
        landed.wait(residual_parity_);
        residual_parity_ ^= 1;
#pragma unroll
        for (int i = 0; i < kPassSteps && first + i < kSteps; ++i) {
          if (i < steps) add_box<kRows>(sums, first + i, mine + i * kBoxBytes);
        }
      }
#pragma unroll
      for (int i = 0; i < kPassSteps && first + i < kSteps; ++i) {
        if (i < steps) fill_box<kRows>(sums, first + i, mine + i * kBoxBytes);
      }
      fence_async_proxy();
      sync_group();  // the leader waits for every warp's results
      if (leads()) {
        for_each_box(
            [&](int token, SharedAddress box) { store_box(params_.out, token, column, box); });
      }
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

  /// For any type and alignment. Each thread parks some sums in the staging area, where a rolled
  /// loop can index them.
  __device__ __forceinline__ void write_elements(const Sums<kMaxTokens>& sums,
                                                 const Tile& tile) const {
    const Problem& problem = params_.problem;
    float* parked =
        static_cast<float*>(__cvta_shared_to_generic(staging())) + threadIdx.x % kGroupThreads;
    const int first_column = tile.first_column(warp_) + lane_index() / 4;
#pragma unroll 1
    for (int step = 0; step < params_.geometry.tokens / kTokenStep; ++step) {
#pragma unroll
      for (int i = 0; i < 8 * kSteps; ++i) {
        if (i / 8 == step) parked[i % 8 * kGroupThreads] = sums[i / 4][i % 4];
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
        float value = parked[i * kGroupThreads];
        if (problem.residual.data != nullptr) value += problem.residual.load(token, column);
        problem.out.store(token, column, value);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_eight(const Visit& visit) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step * kTokenStep >= params_.geometry.tokens) break;
      visit(2 * step);
      visit(2 * step + 1);
    }
  }

  [[nodiscard]] __device__ __forceinline__ SharedAddress staging() const {
    const Geometry& geometry = params_.geometry;
    return shared_address(&header_ + 1) + params_.stages * geometry.stage_bytes() +
           area() * geometry.staging_bytes();
  }

  [[nodiscard]] __device__ __forceinline__ int group() const { return warp_ / 4; }
  /// group() / k_splits, without a division.
  [[nodiscard]] __device__ __forceinline__ int area() const {
    static_assert(kMaxGroups <= 4);
    const int splits = params_.geometry.k_splits;
    return splits == 1 ? group() : group() >= splits ? 1 : 0;
  }
  [[nodiscard]] __device__ __forceinline__ bool leads() const {
    return warp_ % 4 == 0 && elect_one();
  }
  __device__ __forceinline__ void sync_group() const { sync_threads(2 + group(), kGroupThreads); }

  const GemmParams& params_;
  Header& header_;
  int warp_;
  std::uint32_t residual_parity_ = 0;
};

}  // namespace linfuse::cuda::prefill
