// Which work a block takes. The loader and the math warps each walk the same scheduler.
#pragma once

#include <concepts>

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/params.h"

namespace linfuse::cuda::sm90 {

/// One tile of the output, and the block's part of K for it.
struct Work {
  int first_token;
  int tokens;  ///< which may go past the end of x
  int expert;
  int row_tile;
  int first_stage;
  int end_stage;
};

/// A block's place in its list of work.
template <class S>
concept Scheduler = std::copyable<S> && std::constructible_from<S, const GemmParams&> &&
    requires(const S place) {
  { place.has_work() } -> std::same_as<bool>;
  { place.is_first() } -> std::same_as<bool>;
  { place.work() } -> std::same_as<Work>;
  { place.next() } -> std::same_as<S>;
};

__device__ __forceinline__ int split_index(const Geometry& geometry) {
  return geometry.splits_k() ? rank_in_cluster() : 0;
}

/// Clusters take tiles in turn. They go through all of W once for each band of token tiles, which
/// stays in L2. With experts, each of their tiles is a band. A cluster's blocks split K, or take
/// neighbouring tiles of rows.
class BandScheduler {
 public:
  __device__ __forceinline__ explicit BandScheduler(const GemmParams& params)
      : params_(&params), index_(cluster_index()) {}

  [[nodiscard]] __device__ __forceinline__ bool has_work() const {
    const experts::TokenTile* listed = params_->expert_tiles;
    return index_ < params_->tiles() &&
           (listed == nullptr || listed[params_->band_size.divide(index_)].count > 0);
  }
  [[nodiscard]] __device__ __forceinline__ bool is_first() const {
    return index_ < cluster_count();
  }

  [[nodiscard]] __device__ __forceinline__ Work work() const {
    const GemmParams& params = *params_;
    const Geometry& geometry = params.geometry;
    const unsigned band = params.band_size.divide(index_);
    const unsigned in_band = index_ - band * params.band_size.value;
    const unsigned band_start = band * params.band_tiles.value;
    const bool is_last = band_start + params.band_tiles.value > params.token_tiles;
    const Divisor tiles = is_last ? params.last_band_tiles : params.band_tiles;
    const int strip = tiles.divide(in_band);
    const int first_stage = split_index(geometry) * params.split_stages;
    experts::TokenTile tokens{
        .first = static_cast<int>((band_start + in_band - strip * tiles.value) * geometry.tokens),
        .count = geometry.tokens};
    if (params.expert_tiles != nullptr) tokens = params.expert_tiles[band];
    return {.first_token = tokens.first,
            .tokens = tokens.count,
            .expert = tokens.expert,
            .row_tile = geometry.multicast ? 2 * strip + rank_in_cluster() : strip,
            .first_stage = first_stage,
            .end_stage = min(first_stage + params.split_stages, params.k_stages)};
  }

  [[nodiscard]] __device__ __forceinline__ BandScheduler next() const {
    BandScheduler later = *this;
    later.index_ += cluster_count();
    return later;
  }

 private:
  const GemmParams* params_;
  int index_;
};

}  // namespace linfuse::cuda::sm90
