// Many outputs of few inputs, as in an expand. The inputs wait in shared memory as fp32, and a few
// neighbouring lanes split those of four outputs, so that a warp reads whole sectors of the factor.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/lora/gather/chunk.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::gathered {

inline constexpr int kWideThreads = 128;
inline constexpr int kQuad = 4;

template <class Source>
struct WideParams {
  Product product;
  unsigned column_blocks;
  int lane_shift;  ///< 2 to this power lanes share four outputs
  Source source;
};

/// One thread's outputs for a run of up to `kTokens` tokens with one factor.
template <int kTokens, class Chunk>
class WideRun {
 public:
  /// Starts the loads that do not depend on x.
  __device__ __forceinline__ WideRun(const Product& product, const Factor& factor,
                                     std::int64_t first_token, int tokens, std::int64_t column,
                                     int lane_shift)
      : product_(product),
        factor_(factor),
        first_token_(first_token),
        column_(column),
        tokens_(tokens),
        lanes_(1 << lane_shift),
        part_(threadIdx.x & (lanes_ - 1)),
        pitch_(round_up(static_cast<int>(factor.inputs), kChunk)) {
    load_weights(part_ * kChunk);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      before_[t] = product.accumulates && stores(t) ? output(t).fetch() : Quad::Bits{};
    }
  }

  __device__ __forceinline__ void stage_inputs(float* staged) const {
    for (int index = threadIdx.x; index < tokens_ * pitch_; index += kWideThreads) {
      const int t = kTokens == 1 ? 0 : index / pitch_;
      const int k = index - t * pitch_;
      staged[index] = k < factor_.inputs ? product_.x.load(first_token_ + t, k) : 0.0F;
    }
  }

  __device__ __forceinline__ void multiply(const float* staged) {
    for (int k = part_ * kChunk; k < pitch_; k += lanes_ * kChunk) {
      Float4 weights[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        weights[i] = {next_[0][i], next_[1][i], next_[2][i], next_[3][i]};
      load_weights(k + lanes_ * kChunk);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t >= tokens_) break;
        const Float4 inputs[] = {Float4::at(staged + t * pitch_ + k),
                                 Float4::at(staged + t * pitch_ + k + 4)};
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
#pragma unroll
          for (int j = 0; j < kQuad; ++j) sums_[t][j] += inputs[i / 4][i % 4] * weights[i][j];
        }
      }
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= tokens_) break;
      Float4 values = Quad::widen(before_[t], product_.out.dtype);
      for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (int j = 0; j < kQuad; ++j)
          sums_[t][j] += __shfl_xor_sync(kAllLanes, sums_[t][j], distance);
      }
#pragma unroll
      for (int j = 0; j < kQuad; ++j) values[j] += factor_.scale * sums_[t][j];
      if (stores(t)) output(t).store(values);
    }
  }

 private:
  __device__ __forceinline__ void load_weights(int k) {
#pragma unroll
    for (int j = 0; j < kQuad; ++j)
      next_[j] = Chunk::at(line_of(factor_, product_.dtype, column_ + j), k);
  }

  [[nodiscard]] __device__ __forceinline__ bool stores(int t) const {
    return t < tokens_ && part_ == 0 && column_ < factor_.outputs;
  }

  [[nodiscard]] __device__ __forceinline__ Quad output(int t) const {
    const std::int64_t rest = factor_.outputs - column_;
    return {product_.out, first_token_ + t, column_, rest < kQuad ? static_cast<int>(rest) : kQuad};
  }

  const Product& product_;
  const Factor& factor_;
  std::int64_t first_token_;
  std::int64_t column_;
  int tokens_;
  int lanes_;
  int part_;
  int pitch_;
  Chunk next_[kQuad];
  Quad::Bits before_[kTokens];
  Float4 sums_[kTokens] = {};
};

template <class Source, int kTokens>
__global__ __launch_bounds__(kWideThreads) void wide_kernel(
    const __grid_constant__ WideParams<Source> params) {
  extern __shared__ __align__(16) float shared[];
  const Product& product = params.product;
  const std::int64_t first_token = std::int64_t{blockIdx.x / params.column_blocks} * kTokens;
  const std::int64_t thread =
      std::int64_t{blockIdx.x % params.column_blocks} * kWideThreads + threadIdx.x;
  const std::int64_t column = (thread >> params.lane_shift) * kQuad;
  // The shrink let this kernel start only after its own wait, so all but x is ready.
  if (product.follows_shrink) {
    __threadfence();  // drops older ids, factors and y from L1
  } else {
    wait_for_predecessor();
  }
  release_successor();

  const std::int64_t rest = product.tokens - first_token;
  const int tokens = rest < kTokens ? static_cast<int>(rest) : kTokens;
  const std::int64_t my_key = params.source.key(first_token + min(lane_index(), tokens - 1));
  for (int begin = 0; begin < tokens;) {
    const std::int64_t key = __shfl_sync(kAllLanes, my_key, begin);
    const unsigned others = __ballot_sync(kAllLanes, lane_index() >= tokens || my_key != key);
    const int count = __ffs(others >> begin) - 1;
    const Factor factor = params.source.at(key);
    if (factor.outputs > 0) {
      with_chunk(factor, product.dtype, true, [&]<class Chunk>(Chunk) {
        WideRun<kTokens, Chunk> run(product, factor, first_token + begin, count, column,
                                    params.lane_shift);
        wait_for_predecessor();
        if (begin > 0)
          __syncthreads();  // the writers wait for the readers of the last run's inputs
        run.stage_inputs(shared);
        __syncthreads();  // the readers wait for the writers
        run.multiply(shared);
        run.finish();
      });
    }
    begin += count;
  }
  // A block with no work must not let the next kernel overtake the shrink.
  wait_for_predecessor();
}

}  // namespace linfuse::cuda::gathered
