// For each block of tokens, the threads together stage x and shrink it through the adapters' A.
// After one barrier each takes whole tiles: base product, expand through B, epilogue. No sum is
// split between threads, so the bits do not depend on which thread takes what.
#include "cpu/pipeline.h"

#include <omp.h>

#include <algorithm>

#include "core/scratch.h"
#include "cpu/adapter_runs.h"
#include "cpu/base_input.h"
#include "cpu/epilogue.h"
#include "cpu/lora.h"
#include "cpu/norm.h"
#include "cpu/round_robin.h"
#include "cpu/tile_grid.h"

namespace linfuse::cpu {
namespace {

/// Blocks get shorter where a token's staged inputs and shrunk values would add up to more.
constexpr std::int64_t kBlockBudgetBytes = std::int64_t{32} << 20;

/// About 4 µs on one core, which is what a second thread must save to pay for waking it.
constexpr double kMinParallelProducts = 1 << 16;

std::int64_t staged_depth(const BaseProduct& product, const Problem& problem) {
  return problem.has_base() ? round_up(problem.weight.depth(problem.k), product.depth_granule) : 0;
}

/// A token's rewritten inputs, then their scale, in whole vectors.
std::int64_t rewritten_floats(const Problem& problem) {
  const WeightData& weight = problem.weight;
  return rewrites_input(weight) ? round_up(weight.depth(problem.k) + 1, kMaxLanes) : 0;
}

/// Blocks of equal length, so that the last does not read all of W for a few tokens.
int block_tokens(const BaseProduct& product, const Problem& problem) {
  const std::int64_t token_floats =
      staged_depth(product, problem) + rewritten_floats(problem) + shrunk_floats(problem.adapters);
  const std::int64_t affordable =
      kBlockBudgetBytes / std::int64_t{sizeof(float)} / std::max<std::int64_t>(token_floats, 1);
  const std::int64_t longest =
      std::clamp<std::int64_t>(affordable, product.token_granule, product.max_tile_tokens);
  const std::int64_t blocks = ceil_div(problem.tokens, longest);
  return static_cast<int>(round_up(ceil_div(problem.tokens, blocks), product.token_granule));
}

/// One or all: libgomp ends and restarts threads whenever a team's size changes.
int worker_count(const Problem& problem, const DeviceInfo& device) {
  // The pool's ranks are not known when planning; this also stands for the epilogue's cost.
  constexpr std::int64_t kTypicalRank = 16;
  const std::int64_t per_token =
      (problem.has_base() ? problem.k * problem.n : 0) + kTypicalRank * (problem.k + problem.n);
  const double products = static_cast<double>(problem.tokens) * static_cast<double>(per_token);
  return products < kMinParallelProducts ? 1 : device.processors;
}

struct Buffers {
  Buffers(const BaseProduct& product, const Problem& problem, const Tiling& tiling,
          ScratchCarver& carver)
      : tile_floats(std::int64_t{tiling.tile_tokens} * kMaxTileRows),
        worker_floats(product.needs_partials ? 2 * tile_floats : tile_floats),
        staged(carver.take<float>(tiling.tile_tokens * staged_depth(product, problem))),
        rewritten(carver.take<float>(tiling.tile_tokens * rewritten_floats(problem))),
        shrunk(carver.take<float>(tiling.tile_tokens * shrunk_floats(problem.adapters))),
        tiles(carver.take<float>(tiling.workers * worker_floats)) {}

  std::int64_t tile_floats;
  std::int64_t worker_floats;
  float* staged;
  float* rewritten;
  float* shrunk;
  float* tiles;  ///< each worker's sums, then its partials
};

/// One thread's view of a call. Every thread of the team must run the same blocks.
class Worker {
 public:
  Worker(const BaseProduct& product, const Problem& problem, const Buffers& buffers)
      : product_(product),
        problem_(problem),
        staged_{.data = buffers.staged,
                .depth = staged_depth(product, problem),
                .source = {buffers.rewritten, rewritten_floats(problem)},
                .inputs = problem.weight.depth(problem.k)},
        shrunk_{.data = buffers.shrunk},
        sums_(buffers.tiles + omp_get_thread_num() * buffers.worker_floats),
        partials_(sums_ + buffers.tile_floats) {}

  void run_block(Range block) {
    staged_.tokens = block;
    shrunk_.first_token = block.begin;
    find_source(block);
    stage_and_shrink(block);
    // Every tile reads what all the threads have staged and shrunk.
#pragma omp barrier
    const TileGrid grid(problem_, block, product_.token_granule, product_.column_granule,
                        omp_get_num_threads());
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t index = 0; index < grid.size(); ++index) compute(grid[index]);
  }

 private:
  void find_source(Range block) {
    const Rows& x = problem_.x;
    if (!rewrites_input(problem_.weight)) {
      staged_.source = {x.row(block.begin), x.stride, x.dtype};
      return;
    }
    // It ends in a barrier, as any thread may stage any part of a token.
#pragma omp for schedule(static)
    for (std::int64_t token = block.begin; token < block.end; ++token) {
      float* values = rewritten(token);
      values[staged_.inputs] = write_base_input(problem_, token, values);
    }
  }

  [[nodiscard]] float* rewritten(std::int64_t token) const {
    return reinterpret_cast<float*>(staged_.source.row(token - staged_.tokens.begin));
  }

  void stage_and_shrink(Range block) {
    RoundRobin turns(omp_get_thread_num(), omp_get_num_threads());
    const Range inputs{0, staged_.depth};
    for (std::int64_t token = block.begin; token < block.end; token += product_.token_granule) {
      for (std::int64_t k = 0; k < inputs.end; k += kStagingDepth) {
        if (!turns.take()) continue;
        product_.stage(problem_, staged_, block.piece(token, product_.token_granule),
                       inputs.piece(k, kStagingDepth));
      }
    }
    if (problem_.has_adapters()) {
      shrink(problem_, runs_.of(problem_.adapters, block), shrunk_, turns);
    }
  }

  void compute(const Tile& tile) {
    for (int range = 0; range < row_ranges(problem_); ++range) {
      const Sums sums = sums_of(problem_, tile, range, sums_);
      if (staged_.depth > 0) {
        product_.multiply(problem_, staged_, sums, partials_);
        if (problem_.weight.quantizes_inputs) apply_input_scales(sums);
      } else {
        clear(sums);
      }
      if (problem_.has_adapters()) {
        expand(problem_, runs_.of(problem_.adapters, tile.tokens), shrunk_, sums);
      }
    }
    finish_tile(problem_, tile, sums_);
  }

  void apply_input_scales(const Sums& sums) const {
    for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; ++token) {
      const float scale = rewritten(token)[staged_.inputs];
      for (float& sum : std::span(sums.of(token), sums.rows.size())) sum *= scale;
    }
  }

  static void clear(const Sums& sums) {
    for (std::int64_t token = sums.tokens.begin; token < sums.tokens.end; ++token) {
      std::fill_n(sums.of(token), sums.rows.size(), 0.0F);
    }
  }

  const BaseProduct& product_;
  const Problem& problem_;
  StagedInputs staged_;
  Shrunk shrunk_;
  float* sums_;
  float* partials_;
  AdapterRuns runs_;
};

}  // namespace

Offer offer_pipeline(const BaseProduct& product, const Problem& problem, const DeviceInfo& device) {
  if (product.in_integers != has_integer_product(problem.weight)) {
    return refuse(product.in_integers ? "needs int8 weights that quantise their inputs"
                                      : "does not sum int8 products in int32");
  }
  if (problem.has_base() && product.reads != nullptr && !product.reads(problem)) {
    return refuse("has no reader for this format");
  }
  const Tiling tiling{.tile_tokens = block_tokens(product, problem),
                      .tile_rows = kMaxTileRows,
                      .workers = worker_count(problem, device)};
  ScratchCarver carver;
  const NormedInputs normed(problem, carver);
  [[maybe_unused]] const Buffers buffers(product, problem, tiling, carver);
  return {.tiling = tiling, .scratch_bytes = carver.bytes()};
}

void run_pipeline(const BaseProduct& product, const Problem& given, const Tiling& tiling,
                  void* scratch) {
  ScratchCarver carver(scratch);
  const Problem problem = NormedInputs(given, carver).fill(given, tiling.workers);
  const Buffers buffers(product, problem, tiling, carver);
  const Range tokens{0, problem.tokens};
#pragma omp parallel num_threads(tiling.workers)
  {
    Worker worker(product, problem, buffers);
    for (std::int64_t first = 0; first < tokens.end; first += tiling.tile_tokens) {
      if (first > 0) {
        // The last block's tiles must be finished before its buffers are filled again.
#pragma omp barrier
      }
      worker.run_block(tokens.piece(first, tiling.tile_tokens));
    }
  }
}

}  // namespace linfuse::cpu
