#include "cuda/common/epilogue.cuh"
#include "cuda/common/grid.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/reference/dequantize.h"
#include "formats/weight_element.h"

namespace linfuse::cuda {
namespace {

/// A thread of the element kernel writes this many neighbours, to spread the cost of their row.
constexpr int kRun = 16;
/// Of 16 bytes of the output.
constexpr int kPieceInputs = 8;
constexpr int kLanePieces = 4;
constexpr int kWarpInputs = 32 * kLanePieces * kPieceInputs;

struct Params {
  Dequantization job;
  std::int64_t first_row;
};

__global__ void element_kernel(const __grid_constant__ Params params) {
  const Dequantization& job = params.job;
  for_each_element(job.n, ceil_div(job.k, kRun), [&](std::int64_t index, std::int64_t run) {
    const WeightRow row(job.weight, job.dense_dtype, params.first_row + index);
#pragma unroll
    for (int quad = 0; quad < kRun; quad += 4) {
      const std::int64_t k = run * kRun + quad;
      const int count = static_cast<int>(std::min<std::int64_t>(job.k - k, 4));
      Float4 values;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = i < count ? row.unscaled(k + i) * row.scale() : 0.0F;
      Quad(job.out, index, k, count).store(values);
    }
  });
}

/// Each word of a run of codes has two neighbours of every piece, 16 bits apart.
template <Format kFormat>
__device__ __forceinline__ uint4 convert(uint4 run, unsigned input, float zero, float scale,
                                         DType dtype) {
  constexpr FormatInfo kInfo = info_of(kFormat);
  constexpr unsigned kMask = (1 << kInfo.bits) - 1;
  const unsigned shift = input / kPieceInputs * kInfo.bits % 16;
  const auto pair = [&](std::uint32_t word) {
    const float low = (kInfo.decode(word >> shift & kMask) - zero) * scale;
    const float high = (kInfo.decode(word >> shift >> 16 & kMask) - zero) * scale;
    return dtype == DType::kFloat16 ? pack_pair<Half>(low, high) : pack_pair<BFloat16>(low, high);
  };
  return {pair(run.x), pair(run.y), pair(run.z), pair(run.w)};
}

template <Format kFormat>
__global__ void vector_kernel(const __grid_constant__ Params params) {
  constexpr int kRunInputs = 8 * kRunBytes / info_of(kFormat).bits;
  const Dequantization& job = params.job;
  const WeightData& weight = job.weight;
  const auto k = static_cast<unsigned>(job.k);
  const auto visit = [&](std::int64_t index, unsigned stretch) {
    const std::int64_t row = params.first_row + index;
    const auto* codes = reinterpret_cast<const uint4*>(weight.row(row));
    const auto input = [&](int i) {
      return stretch * kWarpInputs + (32 * i + lane_index()) * kPieceInputs;
    };
    uint4 runs[kLanePieces];
#pragma unroll
    for (int i = 0; i < kLanePieces; ++i) runs[i] = codes[min(input(i), k - 1) / kRunInputs];
#pragma unroll
    for (int i = 0; i < kLanePieces; ++i) {
      if (input(i) >= k) break;
      float zero = 0.0F;
      float scale = 1.0F;
      if (weight.grouped()) {
        const unsigned group = input(i) / weight.group_size;
        if (weight.zeros.data != nullptr) zero = weight.zeros.load(row, group);
        scale = group_scale(weight, row, group);
      } else {
        zero = weight.zero(row);
        if (weight.scales.data != nullptr) scale = weight.scales.load(0, row);
      }
      reinterpret_cast<uint4*>(job.out.row(index))[input(i) / kPieceInputs] =
          convert<kFormat>(runs[i], input(i), zero, scale, job.out.dtype);
    }
  };
  for_each_element<32>(job.n, ceil_div(job.k, kWarpInputs), visit);
}

bool takes_vectors(const Dequantization& job) {
  const WeightData& weight = job.weight;
  return weight.format != Format::kDense && weight.places == nullptr && weight.part_count == 1 &&
         is_aligned(weight.parts[0].data, kRunBytes) && weight.group_size % kPieceInputs == 0 &&
         job.k % kPieceInputs == 0 && job.k < INT32_MAX && job.out.dtype != DType::kFloat32 &&
         job.out.aligned_to(16);
}

}  // namespace

void dequantize_rows(const Dequantization& job, std::int64_t first_row, Stream stream) {
  const Params params{job, first_row};
  if (!takes_vectors(job)) {
    return launch(element_kernel, plain_shape(job.n * ceil_div(job.k, kRun)), params, stream);
  }
  with_format(job.weight.format, [&]<Format kFormat>(std::integral_constant<Format, kFormat>) {
    if constexpr (kFormat != Format::kDense) {
      launch(vector_kernel<kFormat>, plain_shape(job.n * ceil_div(job.k, kWarpInputs) * 32), params,
             stream);
    }
  });
}

void run(const Dequantization& job, Stream stream) {
  const DeviceScope scope(job.device.index);
  dequantize_rows(job, 0, stream);
}

}  // namespace linfuse::cuda
