// The prologue kernel. A block takes one token, and lets the next launch start at once, to fetch
// its weights. All of its warps do each step:
//
//   1. Wait for the kernel before (PDL). Read x, add the residual, and store that sum.
//   2. Find the sum of squares and the largest value, around the block's one barrier.
//   3. Store the normalised row, its codes, or both.
//
// A usual row stays in registers from step 1 to step 3. A longer one is read again.
#pragma once

#include "cuda/common/prologue.h"
#include "cuda/common/prologue_pieces.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/overlap.cuh"
#include "formats/codes.h"

namespace linfuse::cuda::prologue {

/// Such a block leaves the registers for one of the layer's.
inline constexpr int kMaxThreads = 512;

struct Params {
  std::int64_t k;
  Rows x;
  NormData norm;
  Rows result;  ///< x as the layer reads it; null data if only the codes are wanted
  BaseInputs base;
  float input_scale;
  bool beside;  ///< whether x is there already, and only the end must wait for the kernel before
};

struct NoNorm {
  using Bits = int;
};

constexpr int held_pieces(bool norms) { return norms ? 2 : 4; }

/// Magnitudes are compared by their bits, which puts a NaN above all others.
__device__ __forceinline__ unsigned largest_of(const Piece& piece) {
  unsigned largest = 0;
#pragma unroll
  for (const float value : piece.values) largest = max(largest, __float_as_uint(value) & INT32_MAX);
  return largest;
}

/// A thread's pieces of one stretch of the row. `X` reads x, and `W` the norm's weight.
template <class X, class W>
class Held {
 public:
  static constexpr bool kNorms = !std::is_same_v<W, NoNorm>;
  static constexpr int kPieces = held_pieces(kNorms);
  using Index = std::conditional_t<std::is_same_v<X, Elements>, std::int64_t, int>;

  __device__ __forceinline__ Held(const Params& params, Index k) : params_(params), k_(k) {}

  [[nodiscard]] __device__ __forceinline__ static int stretch() {
    return kPieces * blockDim.x * kPieceInputs;
  }
  [[nodiscard]] __device__ __forceinline__ Index first(int piece) const {
    return start_ + (piece * blockDim.x + threadIdx.x) * kPieceInputs;
  }

  /// Every load comes before any store, which might be to the same place.
  __device__ __forceinline__ void fetch(Index start, bool again) {
    const NormData& norm = params_.norm;
    const bool has_sum = norm.sum.data != nullptr;
    start_ = start;
    typename X::Bits residuals[kPieces] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      inputs_[i] =
          X::fetch(kNorms && has_sum && again ? norm.sum : params_.x, blockIdx.x, first(i), k_);
      if constexpr (kNorms) {
        weights_[i] = W::fetch(norm.weight, 0, first(i), k_);
        residuals[i] = X::fetch(norm.residual, blockIdx.x, first(i), has_sum && !again ? k_ : 0);
      }
    }
    if (kNorms && has_sum && !again) add(residuals);
  }

  __device__ __forceinline__ void add(const typename X::Bits (&residuals)[kPieces]) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Piece sum = X::widen(inputs_[i]);
      const Piece residual = X::widen(residuals[i]);
#pragma unroll
      for (int j = 0; j < kPieceInputs; ++j) sum.values[j] += residual.values[j];
      inputs_[i] = X::round(sum, params_.x.dtype);
      X::store(params_.norm.sum, blockIdx.x, first(i), k_, inputs_[i]);
    }
  }

  __device__ __forceinline__ void measure(float& squares, unsigned& largest) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if constexpr (kNorms) {
        const Piece inputs = X::widen(inputs_[i]);
#pragma unroll
        for (const float value : inputs.values) squares = fmaf(value, value, squares);
        largest = max(largest, largest_of(weighted(i)));
      } else {
        largest = max(largest, X::largest(inputs_[i]));
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ typename X::Bits result(int piece, float factor) const {
    return kNorms ? scaled(weighted(piece), factor) : inputs_[piece];
  }

  /// Rounding keeps the order of values, so the largest before it is the largest after.
  [[nodiscard]] __device__ __forceinline__ float largest_result(unsigned largest,
                                                                float factor) const {
    const Piece piece{{__uint_as_float(largest)}};
    return kNorms ? X::widen(scaled(piece, factor)).values[0] : piece.values[0];
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Piece weighted(int index) const {
    Piece piece = X::widen(inputs_[index]);
    if constexpr (kNorms) {
      const Piece weights = W::widen(weights_[index]);
#pragma unroll
      for (int i = 0; i < kPieceInputs; ++i) piece.values[i] *= weights.values[i];
    }
    return piece;
  }

  [[nodiscard]] __device__ __forceinline__ typename X::Bits scaled(Piece piece,
                                                                   float factor) const {
#pragma unroll
    for (float& value : piece.values) value *= factor;
    return X::round(piece, params_.x.dtype);
  }

  const Params& params_;
  Index k_;
  Index start_ = 0;
  typename X::Bits inputs_[kPieces];
  typename W::Bits weights_[kPieces];
};

/// Gives every thread the block's sum and maximum. The order depends on the block's size alone.
template <bool kSums>
__device__ __forceinline__ void reduce(float& squares, unsigned& largest) {
  extern __shared__ uint2 by_warp[];
  const uint2 own{kSums ? __float_as_uint(warp_sum(squares)) : 0,
                  __reduce_max_sync(kAllLanes, largest)};
  if (lane_index() == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();  // all wait for every warp's
  const uint2 other = 32 * lane_index() < blockDim.x ? by_warp[lane_index()] : uint2{};
  if (kSums) squares = warp_sum(__uint_as_float(other.x));
  largest = __reduce_max_sync(kAllLanes, other.y);
}

/// It is the division's own quick path, without the branch that keeps several from overlapping.
/// Only a static scale leaves values so far beyond the codes that this could overflow.
__device__ __forceinline__ Piece divide(Piece piece, float scale, bool is_static) {
  const float reciprocal = 1.0F / scale;
  if (is_static) {
    const float limit = 512 * scale;
#pragma unroll
    for (float& value : piece.values)
      value = fabsf(value) > limit ? copysignf(limit, value) : value;
  }
#pragma unroll
  for (float& value : piece.values) {
    const float guess = value * reciprocal;
    value = fmaf(fmaf(-guess, scale, value), reciprocal, guess);
  }
  return piece;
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
  return __byte_perm(code(low), code(high), 0x0040);
}

/// Codes lie as the weights' do, which interleaves the pieces of two neighbouring lanes.
template <Format kFormat>
__device__ __forceinline__ void store_codes(const Params& params, int first, int k,
                                            const Piece& steps) {
  static_assert(kRunBytes == 2 * kPieceInputs && byte_position(1) == 2 && byte_position(9) == 3);
  const auto pair = [&](int i) {
    return encode_pair<kFormat>(steps.values[i], steps.values[i + 1]);
  };
  const std::uint32_t low = __byte_perm(pair(0), pair(2), 0x5410);
  const std::uint32_t high = __byte_perm(pair(4), pair(6), 0x5410);
  const bool odd = threadIdx.x % 2 == 1;
  const std::uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
  const std::uint32_t earlier = odd ? other : low;
  const std::uint32_t later = odd ? high : other;
  if (first / kRunBytes * kRunBytes >= k) return;
  const Rows& codes = params.base.values;
  *reinterpret_cast<uint2*>(static_cast<std::byte*>(codes.data) + blockIdx.x * codes.stride +
                            first) = {__byte_perm(earlier, later, 0x5140),
                                      __byte_perm(earlier, later, 0x7362)};
}

/// Int8 has no NaN, so a token with one gets it as its scale.
__device__ __forceinline__ float scale_for(Format format, float largest, float fixed) {
  if (fixed > 0) return isnan(largest) ? NAN : fixed;
  return isfinite(largest) ? symmetric_scale(format, largest) : NAN;
}

/// Half a warp has one group. It stores the scale too.
template <Format kFormat>
__device__ __forceinline__ float scale_of_group(const Params& params, int first, int k,
                                                unsigned largest) {
  constexpr int kLanes = kInputGroup / kPieceInputs;
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const float scale = scale_for(kFormat, __uint_as_float(largest), 0);
  if (threadIdx.x % kLanes == 0 && first < k) {
    const Rows& scales = params.base.scales;
    static_cast<float*>(
        scales.data)[first / kInputGroup * scales.stride + scale_place(blockIdx.x)] = scale;
  }
  return scale;
}

/// With the dense format, it makes no codes.
template <class X, class W, Format kFormat, bool kInGroups>
__device__ __forceinline__ void run_token(const Params& params) {
  using Row = Held<X, W>;
  using Index = typename Row::Index;
  constexpr bool kScalesToken = kFormat != Format::kDense && !kInGroups;
  const auto k = static_cast<Index>(params.k);
  Row row(params, k);
  float factor = 1.0F;
  float scale = 1.0F;
  if constexpr (Row::kNorms || kScalesToken) {
    float squares = 0.0F;
    unsigned largest = 0;
    // Backwards, to end with the first stretch in registers.
    Index start = 0;
#pragma unroll 1
    while (start + Row::stretch() < k) start += Row::stretch();
#pragma unroll 1
    do {
      row.fetch(start, false);
      row.measure(squares, largest);
    } while ((start -= Row::stretch()) >= 0);
    reduce<Row::kNorms>(squares, largest);
    factor = rsqrtf(squares / static_cast<float>(params.k) + params.norm.eps);
    if constexpr (kScalesToken) {
      scale = scale_for(kFormat, row.largest_result(largest, factor), params.input_scale);
      if (threadIdx.x == 0) static_cast<float*>(params.base.scales.data)[blockIdx.x] = scale;
    }
  } else {
    row.fetch(0, false);
  }

  const Index padded = round_up(k, Index{kPieceInputs});
#pragma unroll 1
  for (Index next = Row::stretch();; next += Row::stretch()) {
#pragma unroll
    for (int i = 0; i < Row::kPieces; ++i) {
      const Index first = row.first(i);
      if (first - lane_index() * kPieceInputs >= k) break;  // as a warp
      const typename X::Bits bits = row.result(i, factor);
      if (params.result.data != nullptr) X::store(params.result, blockIdx.x, first, padded, bits);
      if constexpr (kFormat != Format::kDense) {
        if (kInGroups) scale = scale_of_group<kFormat>(params, first, k, X::largest(bits));
        store_codes<kFormat>(params, first, k,
                             divide(X::widen(bits), scale, !kInGroups && params.input_scale > 0));
      }
    }
    if (next >= k) break;
    row.fetch(next, true);
  }
}

template <class X, class W, Format kFormat = Format::kDense, bool kInGroups = false>
__global__ void __launch_bounds__(kMaxThreads, std::is_same_v<X, Elements> ? 1 : 2)
    kernel(const __grid_constant__ Params params) {
  release_successor();
  // The caller's weight may not be read yet, but L2 sees whatever is still written to it.
  const int ahead = 2 * kPieceInputs * threadIdx.x;
  if (Held<X, W>::kNorms && ahead < params.k) {
    prefetch_to_l2(params.norm.weight.row(0) + ahead * size_of(params.norm.weight.dtype));
  }
  if (params.beside) {
    __threadfence();  // empties L1, which may hold an earlier x
  } else {
    wait_for_predecessor();
  }
  run_token<X, W, kFormat, kInGroups>(params);
  if (params.beside && blockIdx.x + 1 == gridDim.x) wait_for_predecessor();
}

}  // namespace linfuse::cuda::prologue
