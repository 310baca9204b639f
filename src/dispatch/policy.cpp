// Every preference between two kernels, with the measurement behind it. CUDA's are from an H100.
#include "dispatch/policy.h"

#include <algorithm>

#include "dispatch/kernel_list.h"
#include "formats/format_info.h"

namespace linfuse {
namespace {

constexpr int kLargeSide = 8192;
constexpr int kDeepTokens = 16;
constexpr int kDecodeTokens = 32;
constexpr int kWgmmaTileTokens = 256;

template <class P>
Offer offer_of(std::string_view name, const P& problem, const DeviceInfo& device) {
  const KernelOf<P>* kernel = find_kernel<P>(name);
  return kernel != nullptr ? kernel->offer(problem, device) : refuse("is not in this build");
}

bool can_run(std::string_view name, const Problem& problem, const DeviceInfo& device) {
  return offer_of(name, problem, device).refusal == nullptr;
}

/// Without adapters, wgmma measures up to 30% faster than wide tiles. With them, it gains where the
/// finish kernel would have many rows of B, and on large weights; on small ones its shrink ends
/// last, as it does after a prologue. Its four warpgroups also convert 4 bits up to
/// 10% sooner, where they fill the card.
bool suits_wgmma(const Problem& p, const DeviceInfo& device) {
  constexpr std::int64_t kManyRows = 6000;
  constexpr std::int64_t kLargeWeightBytes = 24'000'000;
  const bool is_wide = p.tokens > kDeepTokens;
  const std::int64_t bytes = p.n * p.weight.depth(p.k) * info_of(p.weight.format).bits / 8;
  const bool has_many_rows = p.n >= (p.weight.grouped() && !is_wide ? kLargeSide : kManyRows);
  const bool hides_shrink = bytes >= kLargeWeightBytes && !p.weight.quantizes_inputs;
  const bool converts_sooner = info_of(p.weight.format).bits == 4 && p.n >= 200 * device.processors;
  const bool is_half_full = p.tokens > kDeepTokens / 2;
  const bool gains = p.has_adapters() ? (is_half_full && has_many_rows) || (is_wide && hides_shrink)
                                      : is_wide || (is_half_full && converts_sooner);
  return gains && can_run("cuda_wgmma", p, device);
}

/// Where nothing is fused, cuBLASLt measures up to 25% faster than wgmma. But it is level on the
/// tokens of a decode step, and up to 12% slower on one tile of tokens with a large weight.
bool suits_cublaslt(const Problem& p) {
  const bool in_place = p.weight.part_count == 1 && p.out.dtype == p.x.dtype && p.x.stride >= p.k &&
                        p.x.aligned_to(16) && p.out.aligned_to(16);
  const bool is_large = std::max(p.k, p.n) >= kLargeSide;
  return p.is_bare_product() && in_place &&
         p.tokens > (is_large ? kWgmmaTileTokens : kDecodeTokens);
}

/// Otherwise the route around cuBLASLt does that part with reference code.
bool has_tuned_steps(Problem p, const DeviceInfo& device) {
  p.weight = {};
  return p.x.stride >= p.k && (!p.has_adapters() || can_run("cuda_lora", p, device));
}

/// From 1024 tokens on, dequantising for cuBLASLt takes 1.3 to 1.6 times the floor on an H100,
/// where the mma kernel takes about 2.5. W8A8 would lose its 8-bit products.
bool suits_dequantizing(const Problem& p, const DeviceInfo& device) {
  return p.tokens >= 1024 && !p.weight.quantizes_inputs && has_tuned_steps(p, device) &&
         can_run("cuda_cublaslt", p, device);
}

/// With scales by row, cuBLASLt works in pairs of 128 × 128 tiles. Where those fill the card it
/// measures up to 13% faster, and elsewhere up to twice as slow. With `fast_accum` it is also up
/// to 6% slower on a long K, or on a large weight that few tokens read.
bool suits_cublaslt(const MatmulProblem& p, const DeviceInfo& device) {
  constexpr int kTile = 128;
  if (p.fast_accum && (p.k() >= kLargeSide || (p.n() >= kLargeSide && p.m() <= 2 * kTile))) {
    return false;
  }
  const std::int64_t tiles = 2 * ceil_div(p.m(), 2 * kTile) * ceil_div(p.n(), kTile);
  const std::int64_t rounds = ceil_div(tiles, device.processors);
  const double fill = static_cast<double>(p.m()) * static_cast<double>(p.n()) /
                      static_cast<double>(rounds * device.processors * kTile * kTile);
  return fill >= (rounds == 1 ? 0.7 : 0.83) && offer_of("cuda_cublaslt", p, device).is_one_launch;
}

/// The mma kernel measures 2 to 16% faster at 8 pairs an expert. At 16, wgmma is up to 15% faster
/// in 4 bits, and about level otherwise.
bool suits_wgmma(const MoeProblem& p) { return p.pairs() > std::int64_t{12} * p.experts; }

/// With AVX2 on int8 4096 × 4096, and much the same on dense, cpu_decode takes about 0.8 of
/// cpu_prefill's time at 12 tokens, the same at 15, and 1.1 times as long at 16.
bool suits_cpu_prefill(const Problem& p) { return p.tokens > 15; }

}  // namespace

const char* deferral(const Kernel& kernel, const Offer& offer, const Problem& problem,
                     const DeviceInfo& device) {
  // The rules below go by the batch, and no two kernels sum in the same order.
  if (problem.batch_invariant) return nullptr;
  const std::string_view name = kernel.name;
  const bool deep = name == "cuda_decode_deep";
  if (deep && offer.tiling.stages < 2) return "has the shared memory for only one stage";
  if ((deep || name == "cuda_decode_wide") && suits_wgmma(problem, device)) {
    return "leaves a call of this size to wgmma";
  }
  if (deep && offer_of("cuda_decode_wide", problem, device).microseconds < offer.microseconds) {
    return "wide tiles are estimated to be faster";
  }
  if (name == "cuda_wgmma" && suits_cublaslt(problem)) {
    return "leaves a plain dense product to cuBLASLt";
  }
  if (name == "cuda_mma" && problem.is_bare_product() && has_tuned_steps(problem, device)) {
    return "leaves a plain dense product to cuBLASLt";
  }
  if (name == "cuda_mma" && suits_dequantizing(problem, device)) {
    return "leaves this many tokens to cuBLASLt, on dequantised weights";
  }
  if (name == "cuda_segmented_lora" && problem.tokens <= kDecodeTokens &&
      can_run("cuda_lora", problem, device)) {
    return "is for more than 32 tokens";
  }
  if (name == "cpu_decode" && suits_cpu_prefill(problem)) return "is slower for this many tokens";
  return nullptr;
}

const char* deferral(const MatmulKernel& kernel, const Offer& /*offer*/,
                     const MatmulProblem& problem, const DeviceInfo& device) {
  if (kernel.name == "cuda_scaled_layer" && suits_cublaslt(problem, device)) {
    return "leaves a large product to cuBLASLt if that fuses its epilogue";
  }
  return nullptr;
}

const char* deferral(const MoeKernel& kernel, const Offer& /*offer*/, const MoeProblem& problem,
                     const DeviceInfo& device) {
  if (problem.up.batch_invariant || kernel.name != "cuda_mma") return nullptr;
  if (suits_wgmma(problem) && offer_of("cuda_wgmma", problem, device).refusal == nullptr) {
    return "leaves experts with this many tokens to wgmma";
  }
  return nullptr;
}

}  // namespace linfuse
