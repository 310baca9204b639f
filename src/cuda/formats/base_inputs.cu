// A block takes one token. It lets the layer's kernel start at once, to fetch its weights.
#include "cuda/common/runtime.h"
#include "cuda/common/warp.cuh"
#include "cuda/formats/base_inputs.h"
#include "cuda/formats/tuned.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/overlap.cuh"
#include "formats/codes.h"

namespace linfuse::cuda {
namespace {

constexpr int kThreads = 256;
/// Such a block leaves the registers for one of the layer's.
constexpr int kMaxQuantizeThreads = 512;
/// A longer row is put in order a window at a time.
constexpr int kWindowPlaces = 16384;

using Run = float[kRunBytes];

/// Calls `visit(index, values)` for this thread's runs of the token. Past the row they hold zeros.
template <class T, class Visit>
__device__ __forceinline__ void for_each_run(const Problem& problem, const Visit& visit) {
  const auto* row = reinterpret_cast<const uint4*>(problem.x.row(blockIdx.x));
  const auto k = static_cast<int>(problem.k);
#pragma unroll 2
  for (int run = threadIdx.x; run * kRunBytes < k; run += blockDim.x) {
    const uint4 low = row[2 * run];
    const uint4 high = run * kRunBytes + 8 < k ? row[2 * run + 1] : uint4{};
    const std::uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    Run values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = unpack_pair<T>(pairs[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
    visit(run, values);
  }
}

template <class T>
__device__ __forceinline__ float scale_of_token(const Problem& problem, float* by_warp) {
  if (problem.weight.input_scale > 0) return problem.weight.input_scale;
  float largest = 0.0F;
  for_each_run<T>(problem, [&](int /*run*/, const Run& values) {
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  });
  largest = warp_max(largest);
  if (lane_index() == 0) by_warp[threadIdx.x / 32] = largest;
  __syncthreads();  // all wait for every warp's largest
  const bool exists = 32 * lane_index() < blockDim.x;
  return symmetric_scale(problem.weight.format, warp_max(exists ? by_warp[lane_index()] : 0.0F));
}

/// value / scale wherever that is within a code's reach. It is the division's own quick path,
/// without the branch that keeps several from overlapping.
__device__ __forceinline__ float divide(float value, float scale, float reciprocal) {
  const float guess = value * reciprocal;
  return fabsf(guess) > 512 ? guess : fmaf(fmaf(-guess, scale, value), reciprocal, guess);
}

/// The codes of two values, in the low 16 bits.
template <Format kFormat>
__device__ __forceinline__ std::uint32_t encode_pair(float low, float high) {
  constexpr Encoding kEncoding = info_of(kFormat).encoding;
  static_assert(info_of(kFormat).bits == 8 &&
                (kEncoding == Encoding::kE4M3 || kEncoding == Encoding::kInteger));
  if (kEncoding == Encoding::kE4M3) return round_to_e4m3(low, high);
  // The sum has the nearest whole number in its low bits, and is quicker than a conversion.
  const auto code = [](float value) {
    return __float_as_uint(fminf(fmaxf(value, -128.0F), 127.0F) + 0x1.8p23F);
  };
  return __byte_perm(code(low), code(high), 0x0040) & 0xFFFF;
}

/// Codes lie as the weights' do. Int8 has no NaN, so a token with one gets it as its scale.
template <class T, Format kFormat>
__global__ void __launch_bounds__(kMaxQuantizeThreads, 2)
    quantize_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ float by_warp[];
  release_successor();
  wait_for_predecessor();
  const float scale = scale_of_token<T>(problem, by_warp);
  auto* runs = reinterpret_cast<uint4*>(problem.base.values.row(blockIdx.x));
  bool has_nan = false;
  const float reciprocal = 1.0F / scale;
  for_each_run<T>(problem, [&](int run, const Run& values) {
    std::uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      static_assert(byte_position(1) == 2 && byte_position(9) == 3);
      const float low = divide(values[i], scale, reciprocal);
      const float high = divide(values[i + 8], scale, reciprocal);
      has_nan |= isnan(low) || isnan(high);
      words[i / 2] |= encode_pair<kFormat>(low, high) << (i % 2 * 16);
    }
    runs[run] = {words[0], words[1], words[2], words[3]};
  });
  has_nan = __syncthreads_or(has_nan) != 0;
  if (threadIdx.x == 0) problem.base.scales.store(blockIdx.x, 0, has_nan ? NAN : scale);
}

template <class T>
auto quantizer_for(Format format) {
  void (*kernel)(Problem) = nullptr;
  with_format(format, [&]<Format kFormat>(std::integral_constant<Format, kFormat>) {
    if constexpr (info_of(kFormat).quantizes_inputs) kernel = quantize_kernel<T, kFormat>;
  });
  return kernel;
}

/// It scatters within shared memory, where two bytes do not cost a whole sector.
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ uint4 window[];
  release_successor();
  wait_for_predecessor();
  const auto* x = reinterpret_cast<const std::uint16_t*>(problem.x.row(blockIdx.x));
  auto* placed = reinterpret_cast<uint4*>(problem.base.values.row(blockIdx.x));
  const auto places = static_cast<int>(problem.weight.place_count);
  for (int first = 0; first < places; first += kWindowPlaces) {
    const unsigned count = min(places - first, kWindowPlaces);
    for (int piece = threadIdx.x; piece < count / 8; piece += kThreads) window[piece] = {};
    __syncthreads();  // the inputs wait for the zeros of places that have none
#pragma unroll 8
    for (int input = threadIdx.x; input < problem.k; input += kThreads) {
      const unsigned place = problem.weight.places[input] - first;
      const std::uint16_t value = x[input];
      if (place < count) reinterpret_cast<std::uint16_t*>(window)[place] = value;
    }
    __syncthreads();  // all wait for a whole window
    for (int piece = threadIdx.x; piece < count / 8; piece += kThreads) {
      placed[first / 8 + piece] = window[piece];
    }
  }
}

}  // namespace

BaseInputScratch::BaseInputScratch(const Problem& problem, ScratchCarver& carver) {
  if (!is_needed(problem)) return;
  const bool quantizes = problem.weight.quantizes_inputs;
  const int bytes = input_row_bytes(problem);
  const DType dtype = quantizes ? DType::kInt8 : problem.x.dtype;
  inputs_.values = {carver.take<std::byte>(problem.tokens * bytes), bytes / size_of(dtype), dtype};
  if (quantizes) inputs_.scales = {carver.take<float>(problem.tokens), 1, DType::kFloat32};
}

Problem BaseInputScratch::fill(Problem problem, Stream stream) const {
  if (!is_needed(problem)) {
    if (!problem.weight.borrowed) problem.base.values = problem.x;
    return problem;
  }
  problem.base = inputs_;
  const dim3 grid(static_cast<unsigned>(problem.tokens));
  if (problem.weight.quantizes_inputs) {
    const auto threads = static_cast<int>(
        std::min<std::int64_t>(round_up(ceil_div(problem.k, kRunBytes), 32), kMaxQuantizeThreads));
    launch(problem.x.dtype == DType::kFloat16 ? quantizer_for<Half>(problem.weight.format)
                                              : quantizer_for<BFloat16>(problem.weight.format),
           {grid, threads, 32 * sizeof(float), true}, problem, stream);
  } else {
    const auto places = static_cast<int>(problem.weight.place_count);
    launch(reorder_kernel, {grid, kThreads, 2 * std::min(places, kWindowPlaces), true}, problem,
           stream);
  }
  return problem;
}

}  // namespace linfuse::cuda
