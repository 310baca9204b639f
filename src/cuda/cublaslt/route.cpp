// The layer around cuBLASLt: dequantise into scratch if need be, multiply to fp32, then finish.
#include <algorithm>

#include "cuda/cublaslt/gemm.h"
#include "cuda/decode/run.h"
#include "cuda/kernels.h"
#include "cuda/plain/convert.h"
#include "cuda/plain/layer.h"
#include "cuda/runtime.h"

namespace linfuse::cuda {
namespace {

/// Longer calls go a tile of tokens at a time, so that the fp32 product and x · Aᵀ stay below this.
constexpr std::int64_t kMaxTileBytes = 256 << 20;
constexpr std::int64_t kTokenStep = 128;

/// Whether the product is the result, so that cuBLASLt can write it.
bool is_bare(const Problem& p) {
  return p.weight.format == Format::kDense && !p.has_adapters() && p.bias.data == nullptr &&
         p.activation == Activation::kNone && !p.gated() && p.residual.data == nullptr &&
         (p.out.dtype == p.x.dtype || p.out.dtype == DType::kFloat32);
}

Problem token_range(Problem problem, std::int64_t begin, std::int64_t count) {
  problem.tokens = std::min(count, problem.tokens - begin);
  for (Rows* rows : {&problem.x, &problem.adapters.ids, &problem.residual, &problem.out}) {
    if (rows->data != nullptr) rows->data = rows->row(begin);
  }
  return problem;
}

/// The scratch of a call, and the steps that use it.
class Route {
 public:
  Route(const Problem& problem, const DeviceInfo& device, int tile_tokens, void* scratch)
      : problem_(problem), device_(device), carver_(scratch) {
    const Problem tile = token_range(problem, 0, tile_tokens);
    workspace_ = carver_.take<std::byte>(static_cast<std::int64_t>(gemm_workspace_bytes(device)));
    if (problem.weight.format != Format::kDense) {
      dense_ = {nullptr, round_up(problem.k, 8), problem.x.dtype};
      dense_.data = carver_.take<std::byte>(problem.n * dense_.stride_bytes());
    }
    if (problem.weight.quantizes_inputs) {
      inputs_ = {{carver_.take<std::byte>(tile.tokens * dense_.stride_bytes()), dense_.stride,
                  dense_.dtype},
                 carver_.take<float>(tile.tokens)};
    }
    if (is_bare(problem)) return;
    products_ = lora::Products::carve(tile, 1, true, carver_);
    if (decode::unsupported(problem, device) == nullptr) {
      lora_.emplace(tile, device, carver_);
    } else {
      plain_shrunk_ = carve_plain_shrunk(tile, carver_);
    }
  }

  [[nodiscard]] std::size_t scratch_bytes() const { return carver_.bytes(); }

  /// Returns the weight as plain matrices. Scales of whole rows wait for the finish, which keeps
  /// this exact.
  WeightData plain_weight(Stream stream) const {
    if (problem_.weight.format == Format::kDense) return problem_.weight;
    Dequantization job{problem_.weight, problem_.x.dtype, problem_.n, problem_.k, dense_};
    if (!job.weight.grouped()) job.weight.scales = {};
    launch_dequantize(job, stream);
    return {.part_count = 1, .parts = {{dense_.row(0), dense_.stride_bytes(), problem_.n}}};
  }

  void run(Problem tile, const WeightData& weight, Stream stream) const {
    if (is_bare(tile)) {
      multiply(tile, weight, tile.out, stream);
      return;
    }
    if (tile.weight.quantizes_inputs) {
      multiply_quantized(tile, weight, stream);
    } else {
      multiply(tile, weight, products_.split(0), stream);
    }
    if (tile.weight.grouped()) tile.weight = weight;  // which has its scales in it
    if (lora_) {
      decode::shrink_and_finish(tile, device_, *lora_, products_, stream);
    } else {
      launch_plain_layer(tile, products_.split(0), plain_shrunk_, stream);
    }
  }

 private:
  void multiply_quantized(Problem tile, const WeightData& weight, Stream stream) const {
    quantize_inputs(tile, inputs_, stream);
    tile.x = inputs_.codes;
    multiply(tile, weight, products_.split(0), stream);
    scale_products(tile, inputs_, products_.split(0), stream);
  }

  void multiply(const Problem& tile, const WeightData& weight, const Rows& out,
                Stream stream) const {
    const int element = size_of(tile.x.dtype);
    std::int64_t first_row = 0;
    for (const WeightData::Part& part : std::span(weight.parts, weight.part_count)) {
      const Gemm gemm{
          tile.tokens,
          part.end_row - first_row,
          tile.k,
          {tile.x},
          {{const_cast<std::byte*>(part.data), part.stride_bytes / element, tile.x.dtype}},
          {{out.row(0) + first_row * size_of(out.dtype), out.stride, out.dtype}}};
      first_row = part.end_row;
      if (gemm.n == 0 || try_gemm(gemm, workspace_, gemm_workspace_bytes(device_), stream))
        continue;
      const Problem bare{
          .device = tile.device,
          .tokens = tile.tokens,
          .k = tile.k,
          .n = gemm.n,
          .x = tile.x,
          .weight = {.part_count = 1, .parts = {{part.data, part.stride_bytes, gemm.n}}},
          .out = gemm.out.rows};
      launch_plain_layer(bare, {}, nullptr, stream);
    }
  }

  const Problem& problem_;
  const DeviceInfo& device_;
  ScratchCarver carver_;
  void* workspace_ = nullptr;
  Rows dense_;
  QuantizedInputs inputs_;
  lora::Products products_;
  std::optional<decode::LoraScratch> lora_;
  float* plain_shrunk_ = nullptr;
};

Offer offer(const Problem& problem, const DeviceInfo& device) {
  if (!problem.has_base()) return refuse("needs a base weight");
  if (problem.k == 0) return refuse("needs at least one input");
  if (problem.scaled_weights_overflow()) return refuse("needs weights that float16 holds");
  const std::int64_t ranks =
      std::int64_t{problem.adapters.slices} * round_up(problem.adapters.max_rank, lora::kUnitRanks);
  const std::int64_t codes = problem.weight.quantizes_inputs ? problem.k : 0;
  const std::int64_t token_bytes = 4 * (lora::Products::stride_for(problem.n) + ranks + codes);
  const std::int64_t fitting =
      is_bare(problem)
          ? 1 << 20
          : std::max(kMaxTileBytes / token_bytes / kTokenStep * kTokenStep, kTokenStep);
  const auto tile_tokens = static_cast<int>(std::min(fitting, problem.tokens));
  return {.tiling = {.tile_tokens = tile_tokens},
          .scratch_bytes = Route(problem, device, tile_tokens, nullptr).scratch_bytes()};
}

void run(const Problem& problem, const DeviceInfo& device, const Tiling& tiling, void* scratch,
         Stream stream) {
  const DeviceScope scope(problem.device.index);
  const Route route(problem, device, tiling.tile_tokens, scratch);
  const WeightData weight = route.plain_weight(stream);
  for (std::int64_t token = 0; token < problem.tokens; token += tiling.tile_tokens) {
    route.run(token_range(problem, token, tiling.tile_tokens), weight, stream);
  }
}

}  // namespace

const Kernel kCublasLt{"cuda_cublaslt", DeviceType::kCuda, offer, run};

}  // namespace linfuse::cuda
