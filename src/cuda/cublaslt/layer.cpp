// The layer around cuBLASLt: dequantise into scratch if need be, multiply to fp32, then finish.
#include <algorithm>

#include "cuda/common/kernels.h"
#include "cuda/common/runtime.h"
#include "cuda/cublaslt/epilogue.h"
#include "cuda/cublaslt/gemm.h"
#include "cuda/reference/convert.h"
#include "cuda/reference/dequantize.h"
#include "cuda/reference/layer.h"
#include "cuda/stream/run.h"

namespace linfuse::cuda {
namespace {

/// Longer calls go a tile of tokens at a time, so that the fp32 product and x · Aᵀ stay below this.
constexpr std::int64_t kMaxTileBytes = 256 << 20;
constexpr std::int64_t kTokenStep = 128;
/// A larger weight is dequantised a panel of rows at a time.
constexpr std::int64_t kMaxPanelBytes = 128 << 20;
constexpr std::int64_t kRowStep = 256;

/// Whether the product is the result, so that cuBLASLt can write it.
bool is_bare(const Problem& p) {
  const WeightData& weight = p.weight;
  const bool is_scaled =
      weight.format == Format::kDense || (weight.grouped() && !weight.quantizes_inputs);
  return is_scaled && p.fuses_nothing() &&
         (p.out.dtype == p.x.dtype || p.out.dtype == DType::kFloat32);
}

/// The panels are of about equal size.
std::int64_t panel_rows_of(const Problem& p) {
  const std::int64_t fitting = kMaxPanelBytes / (round_up(p.k, 8) * size_of(p.x.dtype));
  const std::int64_t panels = ceil_div(p.n, std::max(fitting / kRowStep * kRowStep, kRowStep));
  return std::min(round_up(ceil_div(p.n, panels), kRowStep), p.n);
}

Problem token_range(Problem problem, std::int64_t begin, std::int64_t count) {
  problem.tokens = std::min(count, problem.tokens - begin);
  for (Rows* rows : {&problem.x, &problem.adapters.ids, &problem.residual, &problem.out,
                     &problem.norm.residual, &problem.norm.sum}) {
    if (rows->data != nullptr) rows->data = rows->row(begin);
  }
  return problem;
}

/// The scratch of a call, and the steps that use it.
class CublasLtLayer {
 public:
  CublasLtLayer(const Problem& problem, const DeviceInfo& device, int tile_tokens, void* scratch)
      : problem_(problem),
        device_(device),
        carver_(scratch),
        norm_(token_range(problem, 0, tile_tokens), {}, carver_) {
    const Problem tile = norm_.rest_of(token_range(problem, 0, tile_tokens));
    workspace_ = carver_.take<std::byte>(static_cast<std::int64_t>(gemm_workspace_bytes(device)));
    if (problem.weight.format != Format::kDense) {
      dense_ = {nullptr, round_up(problem.k, 8), problem.x.dtype};
      dense_.data = carver_.take<std::byte>(panel_rows_of(problem) * dense_.stride_bytes());
    }
    if (problem.weight.quantizes_inputs) {
      inputs_ = {{carver_.take<std::byte>(tile.tokens * dense_.stride_bytes()), dense_.stride,
                  dense_.dtype},
                 carver_.take<float>(tile.tokens)};
    }
    if (is_bare(problem)) return;
    products_ = lora::small_batch::Products::carve(tile, 1, true, carver_);
    is_tuned_ = stream::unsupported(problem, device) == nullptr;
    if (!is_tuned_) {
      plain_shrunk_ = carve_plain_shrunk(tile, carver_);
    } else if (problem.has_adapters()) {
      lora_.emplace(tile, device, carver_);
    }
  }

  [[nodiscard]] std::size_t scratch_bytes() const { return carver_.bytes(); }

  [[nodiscard]] bool falls_back(const Problem& tile) const {
    bool lacks = false;
    for_each_gemm(norm_.rest_of(tile), [&](const Gemm& gemm, std::int64_t /*first_row*/) {
      lacks |= !has_algorithm(gemm, gemm_workspace_bytes(device_));
    });
    return lacks;
  }

  void run(Problem tile, bool is_first, Stream stream) const {
    tile = norm_.run(tile, stream);
    if (tile.weight.quantizes_inputs) quantize_inputs(tile, inputs_, stream);
    for_each_gemm(tile, [&](const Gemm& gemm, std::int64_t first_row) {
      const bool is_in_scratch = !is_first && gemm.n == tile.n;
      if (problem_.weight.format != Format::kDense && !is_in_scratch)
        dequantize(first_row, gemm.n, stream);
      multiply(gemm, stream);
    });
    if (is_bare(tile)) return;
    if (tile.weight.quantizes_inputs) scale_products(tile, inputs_, products_.split(0), stream);
    if (tile.weight.grouped()) {  // the product has its scales in it
      tile.weight = {.part_count = 1, .parts = {{dense_.row(0), 0, problem_.n}}};
    }
    if (lora_) {
      stream::shrink_and_finish(tile, device_, *lora_, products_, stream);
    } else if (is_tuned_) {
      launch_epilogue(tile, products_.split(0), stream);
    } else {
      launch_plain_layer(tile, products_.split(0), plain_shrunk_, stream);
    }
  }

 private:
  /// Scales of whole rows wait for the epilogue, which keeps this exact.
  void dequantize(std::int64_t first_row, std::int64_t rows, Stream stream) const {
    Dequantization job{problem_.device, problem_.weight, problem_.x.dtype, rows,
                       problem_.k,      dense_};
    if (!job.weight.grouped()) job.weight.scales = {};
    dequantize_rows(job, first_row, stream);
  }

  /// One for each panel, or for each part of a dense weight that has rows.
  template <class Visit>
  void for_each_gemm(const Problem& tile, const Visit& visit) const {
    const WeightData& weight = problem_.weight;
    const Rows x = weight.quantizes_inputs ? inputs_.codes : tile.x;
    const Rows out = is_bare(tile) ? tile.out : products_.split(0);
    std::int64_t first_row = 0;
    const auto up_to = [&](std::int64_t end_row, const Rows& rows) {
      if (end_row == first_row) return;
      const Rows columns{out.row(0) + first_row * size_of(out.dtype), out.stride, out.dtype};
      visit(Gemm{tile.tokens, end_row - first_row, tile.k, {x}, {rows}, {columns}}, first_row);
      first_row = end_row;
    };
    if (weight.format != Format::kDense) {
      while (first_row < tile.n) up_to(std::min(first_row + panel_rows_of(tile), tile.n), dense_);
      return;
    }
    for (const WeightData::Part& part : std::span(weight.parts, weight.part_count)) {
      up_to(part.end_row,
            {const_cast<std::byte*>(part.data), part.stride_bytes / size_of(x.dtype), x.dtype});
    }
  }

  void multiply(const Gemm& gemm, Stream stream) const {
    if (try_gemm(gemm, workspace_, gemm_workspace_bytes(device_), stream)) return;
    const Rows& weight = gemm.weight.rows;
    const Problem bare{
        .device = problem_.device,
        .tokens = gemm.tokens,
        .k = gemm.k,
        .n = gemm.n,
        .x = gemm.x.rows,
        .weight = {.part_count = 1, .parts = {{weight.row(0), weight.stride_bytes(), gemm.n}}},
        .out = gemm.out.rows};
    launch_plain_layer(bare, {}, nullptr, stream);
  }

  const Problem& problem_;
  const DeviceInfo& device_;
  ScratchCarver carver_;
  Prologue norm_;
  void* workspace_ = nullptr;
  Rows dense_;
  QuantizedInputs inputs_;
  lora::small_batch::Products products_;
  bool is_tuned_ = false;
  std::optional<stream::LoraScratch> lora_;
  float* plain_shrunk_ = nullptr;
};

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return refuse("needs a base weight");
  if (problem.weight.borrowed) return refuse("reads only packed codes");
  if (problem.batch_invariant) return refuse("chooses its algorithm by the batch");
  if (problem.k == 0) return refuse("needs at least one input");
  if (problem.scaled_weights_overflow()) return refuse("needs weights that float16 holds");
  const std::int64_t ranks =
      std::int64_t{problem.adapters.slices} * round_up(problem.adapters.max_rank, lora::kUnitRanks);
  const std::int64_t codes = problem.weight.quantizes_inputs || problem.has_norm() ? problem.k : 0;
  const std::int64_t token_bytes =
      4 * (lora::small_batch::Products::stride_for(problem.n) + ranks + codes);
  const std::int64_t fitting =
      is_bare(problem)
          ? 1 << 20
          : std::max(kMaxTileBytes / token_bytes / kTokenStep * kTokenStep, kTokenStep);
  const auto tile_tokens = static_cast<int>(std::min(fitting, problem.tokens));
  return {.tiling = {.tile_tokens = tile_tokens},
          .scratch_bytes = CublasLtLayer(problem, device, tile_tokens, nullptr).scratch_bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& tiling, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  const CublasLtLayer layer(problem, device, tiling.tile_tokens, scratch);
  for (std::int64_t token = 0; token < problem.tokens; token += tiling.tile_tokens) {
    layer.run(token_range(problem, token, tiling.tile_tokens), token == 0, stream);
  }
}

bool falls_back(const Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  const DeviceScope scope(problem.device.index);
  const CublasLtLayer layer(problem, device, tiling.tile_tokens, nullptr);
  for (std::int64_t token = 0; token < problem.tokens; token += tiling.tile_tokens) {
    if (layer.falls_back(token_range(problem, token, tiling.tile_tokens))) return true;
  }
  return false;
}

}  // namespace

const Kernel kCublasLt{"cuda_cublaslt", DeviceType::kCuda, offer, run, falls_back};

}  // namespace linfuse::cuda
