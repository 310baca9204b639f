// The warps of a finish block that expand, and write the output. They run after the wait, where
// every instruction adds to the call's time, so whatever a strip can settle is settled once.
#pragma once

#include "adapters/adjustment.h"
#include "core/epilogue.h"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/lora/small_batch/expand.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::lora::small_batch {

/// One thread's columns of one token in a strip: in each pass, kThreadQuads runs of four. In a
/// gated layer the rows of W behind each run are two quads: gate and up, or eight interleaved rows.
template <class T, bool kGated>
class Outputs {
  static constexpr int kHalves = kGated ? 2 : 1;
  static constexpr int kSplitsAtOnce = kGated ? 1 : 3;
  static constexpr DType kDType = std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16;

 public:
  __device__ __forceinline__ Outputs(const FinishParams& params, const Share& share,
                                     const Segment& segment, const Strip& strip,
                                     std::int64_t first_token)
      : params_(params), strip_(strip), quad_step_(4 << share.threads_per_token_log2) {
    const Problem& problem = params.problem;
    const int member = threadIdx.x >> share.threads_per_token_log2;
    // A thread without a token starts past the end of every pass.
    offset_ = member < segment.count ? 4 * threadIdx.x - member * quad_step_ : 1 << 28;
    token_ = first_token + segment.tokens[member < segment.count ? member : 0];
    spread_ = kGated && strip.alternating ? 2 : 1;
    second_row_ = spread_ == 2 ? 4 : strip.first_rows[1] - strip.first_rows[0];
    first_delta_ = member * (share.pass_rows + kDeltaSkew);
    second_delta_ = spread_ == 2 ? 4 : share.pass_columns;
    products_ = params.products.data + token_ * params.products.stride + strip.first_rows[0];
    out_ = static_cast<T*>(problem.out.data) + token_ * problem.out.stride + strip.begin;
    residual_ =
        static_cast<T*>(problem.residual.data) + token_ * problem.residual.stride + strip.begin;
    whole_ = params.whole_quads && ((strip.begin | strip.end | second_row_) & 3) == 0;
  }

  /// Starts the loads of the pass of `columns` that begins `first` columns into the strip.
  __device__ __forceinline__ void load(int first, int columns) {
    const Problem& problem = params_.problem;
    // Only the stream kernel is known to tell this one when the caller's tensors may be read.
    if (params_.products.raw) wait_for_predecessor();
    column_ = first + offset_;
    count_ = columns - offset_;
#pragma unroll
    for (int q = 0; q < kThreadQuads; ++q) {
      if (whole_ && count(q) > 0 && adds_residual()) {
        residuals_[q] = __ldcg(reinterpret_cast<const uint2*>(
            residual_ + column(q)));  // before the wait, L1 may be stale
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) sums_[q][half] = {};
    }
    if (!problem.has_base()) return;
    wait_for_predecessor();
    if (whole_) load_products();
  }

  __device__ __forceinline__ void write(FinishHeader& header, const Segment& segment) {
    const Problem& problem = params_.problem;
#pragma unroll
    for (int q = 0; q < kThreadQuads; ++q) {
      if (count(q) <= 0) break;
      if (!whole_ && problem.has_base()) load_ragged_products(q);
      if (params_.products.raw) scale_and_bias(q);
      if (segment.kind == SegmentKind::kAdapter) {
        float* mine = header.deltas + first_delta_ + spread_ * (offset_ + q * quad_step_);
#pragma unroll
        for (int half = 0; half < kHalves; ++half)
          sums_[q][half] += Float4::at(mine + half * second_delta_);
        if (segment.adjusted) adjust(q, mine, header, segment);
      }
      Float4 values = activate_and_gate(sums_[q]);
      if (segment.kind == SegmentKind::kBadId) values = {NAN, NAN, NAN, NAN};
      if (!whole_) {
        add_residual_and_store(problem, token_, strip_.begin + column(q), count(q), values);
        continue;
      }
      if (adds_residual()) values += Quad::widen({residuals_[q].x, residuals_[q].y}, kDType);
      *reinterpret_cast<uint2*>(out_ + column(q)) = {pack_pair<T>(values[0], values[1]),
                                                     pack_pair<T>(values[2], values[3])};
    }
  }

 private:
  /// With a gate there are no registers left for it, and the host clears `whole_quads` instead.
  [[nodiscard]] __device__ __forceinline__ bool adds_residual() const {
    return !kGated && params_.problem.residual.data != nullptr;
  }

  /// Where run `q` of this pass starts in the strip, and the pass's columns from there on.
  [[nodiscard]] __device__ __forceinline__ int column(int q) const {
    return column_ + q * quad_step_;
  }
  [[nodiscard]] __device__ __forceinline__ int count(int q) const {
    return count_ - q * quad_step_;
  }

  [[nodiscard]] __device__ __forceinline__ int row_offset(int q, int half) const {
    return spread_ * column(q) + half * second_row_;
  }

  [[nodiscard]] __device__ __forceinline__ int rows_from(int q, int half) const {
    return spread_ == 2 ? 2 * count(q) - 4 * half : count(q);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kThreadQuads * kHalves; ++i) {
      if (count(i / kHalves) > 0) visit(i / kHalves, i % kHalves);
    }
  }

  __device__ __forceinline__ void load_products() {
    const Products& products = params_.products;
    const float* source = products_;
    for_each_quad(
        [&](int q, int half) { sums_[q][half] = Float4::at(source + row_offset(q, half)); });
#pragma unroll 1
    for (int split = 1; split < products.splits; split += kSplitsAtOnce) {
      Float4 more[kSplitsAtOnce][kThreadQuads][kHalves] = {};
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        source += products.split_stride;
        if (split + i >= products.splits) continue;
        for_each_quad(
            [&](int q, int half) { more[i][q][half] = Float4::at(source + row_offset(q, half)); });
      }
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce * kThreadQuads * kHalves; ++i) {
        const int q = i / kHalves % kThreadQuads;
        sums_[q][i % kHalves] += more[i / kHalves / kThreadQuads][q][i % kHalves];
      }
    }
  }

  /// Rows of products are padded, so four values are always there to read.
  __device__ __forceinline__ void load_ragged_products(int q) {
#pragma unroll 1
    for (int split = 0; split < params_.products.splits; ++split) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float* at = products_ + split * params_.products.split_stride + row_offset(q, half);
        sums_[q][half] += {at[0], at[1], at[2], at[3]};
      }
    }
  }

  __device__ __forceinline__ void scale_and_bias(int q) {
    const Problem& problem = params_.problem;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = strip_.first_rows[0] + row_offset(q, half);
      const int rows = rows_from(q, half);
      if (problem.weight.scales.data != nullptr) {
        sums_[q][half] *= Quad(problem.weight.scales, 0, row, rows).load();
      }
      if (problem.bias.data != nullptr) sums_[q][half] += Quad(problem.bias, 0, row, rows).load();
    }
  }

  /// The sums take the place of their deltas, where a rolled loop can index them.
  __device__ __forceinline__ void adjust(int q, float* parked, const FinishHeader& header,
                                         const Segment& segment) {
    const Problem& problem = params_.problem;
    wait_for_predecessor();  // without a base, this thread has not yet
#pragma unroll
    for (int half = 0; half < kHalves; ++half) sums_[q][half].store(parked + half * second_delta_);
#pragma unroll 1
    for (int i = 0; i < 4 * kHalves; ++i) {
      if (i % 4 >= rows_from(q, i / 4)) continue;
      const int row = strip_.first_rows[0] + row_offset(q, i / 4) + i % 4;
      const int slice = i < 4 ? strip_.slices[0] : strip_.slices[1];
      if (!segment.slices[slice].adjusted) continue;
      const Adjustment* adjustment =
          adjustment_at(segment.slices[slice], row - header.slice_bounds[slice + 1]);
      float& sum = parked[i / 4 * second_delta_ + i % 4];
      const float bias = bias_of(problem, row);
      if (!isinf(bias)) sum = adjusted_sum(problem, adjustment, token_, row, sum - bias) + bias;
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      sums_[q][half] = Float4::at(parked + half * second_delta_);
  }

  [[nodiscard]] __device__ __forceinline__ Float4
  activate_and_gate(const Float4 (&sums)[kHalves]) const {
    const Float4& low = sums[0];
    const Float4& high = sums[kHalves - 1];
    const bool alternating = spread_ == 2;
    Float4 values = activate(params_.problem.activation,
                             alternating ? Float4{low[0], low[2], high[0], high[2]} : low);
    if (kGated)
      values = combine(values, alternating ? Float4{low[1], low[3], high[1], high[3]} : high);
    return values;
  }

  const FinishParams& params_;
  const Strip& strip_;
  int quad_step_;
  int offset_;
  int token_;
  int spread_;  ///< rows of a run per column
  int second_row_;
  int first_delta_;
  int second_delta_;
  const float* products_;
  const T* residual_;
  T* out_;
  /// Whether every quad is complete and aligned, and `residual_` and `out_` have the right type.
  bool whole_;

  int column_;
  int count_;
  Float4 sums_[kThreadQuads][kHalves];
  uint2 residuals_[kThreadQuads];
};

template <class T, bool kGated, bool kSliced>
__device__ __forceinline__ void write_outputs(const FinishParams& params, FinishHeader& header,
                                              const Segment& segment, std::int64_t first_token,
                                              SharedAddress shrunk, Ring ring) {
  const Share& share = header.share;
  const SegmentKind kind = segment.kind;
  for_each_strip<kSliced>(params.problem, header, [&](const Strip& strip) {
    Outputs<T, kGated> outputs(params, share, segment, strip, first_token);
    for_each_pass(share, strip, [&](int first, int columns) {
      outputs.load(first, columns);
      if (kind == SegmentKind::kAdapter) {
        const SharedAddress b = ring.wait_until_full();
        sync_threads<1>(kOutputThreads);  // every thread has read the deltas of the pass before
#pragma unroll 1
        for (int run = 0; run < (kGated ? strip.run_count : 1); ++run) {
          const int row = run * share.pass_columns;
          const int slice = run == 0 ? strip.slices[0] : strip.slices[1];
          const int rows = strip.run_rows(columns);
          expand<T>(header, segment, slice, rows, b + 16 * row, shrunk, header.deltas + row);
          if (kMaySpill<T> && header.spilled_chunks > 0) {
            expand_spilled(params, header, segment, first_token, slice, rows, b + 16 * row, shrunk,
                           header.deltas + row);
          }
        }
        ring.release();
        ring.advance();
        sync_threads<1>(kOutputThreads);  // the deltas are complete
      }
      outputs.write(header, segment);
    });
  });
}

}  // namespace linfuse::cuda::lora::small_batch
