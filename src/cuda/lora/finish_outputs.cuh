// The warps of a finish block that expand, and write the output.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/lora/finish_work.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ring.cuh"

namespace linfuse::cuda::lora {

/// Warps take strips of rows. Tokens are the columns of the product, so none sees another's NaN,
/// and rows past the end of a run land in padding.
template <class T>
__device__ __forceinline__ void expand_run(const Share& share, const Group& group, int slice,
                                           int rows, SharedAddress b, SharedAddress shrunk,
                                           float* deltas) {
  const int lane = lane_index();
  const int planes = ceil_div(group.slices[slice].rank, kFactorPadding);
  const float scale = group.slices[slice].scale;
  const int pitch = share.pass_rows + kDeltaSkew;
  const int member = lane % 4 * 2;
  shrunk +=
      2 * (lane % 8 * share.shrunk_pitch + group.slice_units[slice] * kUnitRanks + (lane & 8));
  deltas += member * pitch + lane / 4;
  for (int first = threadIdx.x / 32 * kStripRows; first < rows; first += kOutputThreads) {
    float sums[2][4] = {};
#pragma unroll 1
    for (int plane = 0; plane < planes; plane += 2) {
      std::uint32_t x[2];
      load_matrices(x, shrunk + 16 * plane);
      // An odd last plane is read twice; the second time it meets the zeros that pad x · Aᵀ.
      const int row = min(plane + lane / 16, planes - 1) * share.pass_rows + first + lane % 16;
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        std::uint32_t a[4];
        load_matrices(a, b + 16 * (row + 16 * tile));
        mma<T>(sums[tile], a, x[0], x[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (member + i % 2 < group.count) {
        deltas[i % 2 * pitch + first + i / 2 * 8] = scale * sums[i / 4][i % 4];
      }
    }
  }
}

/// One thread's four columns of one token in a pass. Their rows of W come as two quads: gate and
/// up, or eight woven rows. Making one starts its loads, a pass ahead of their use.
class Outputs {
 public:
  __device__ __forceinline__ Outputs(const FinishParams& params, const Pass& pass, bool active,
                                     std::int64_t token, int offset)
      : column_(pass.begin + offset), count_(active ? pass.end - column_ : 0) {
    const Problem& problem = params.problem;
    if (count_ <= 0) return;
    if (problem.residual.data != nullptr) {
      residual_ = Quad(problem.residual, token, column_, count_).fetch();
    }
    if (!problem.has_base()) return;
    wait_for_predecessor();
    const int first = pass.first_rows[0] + (pass.woven ? 2 * offset : offset);
    sums_[0] = base(params, token, first, pass.woven ? 2 * count_ : count_);
    if (problem.gated()) {
      sums_[1] = base(params, token, pass.woven ? first + 4 : pass.first_rows[1] + offset,
                      pass.woven ? 2 * count_ - 4 : count_);
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool exist() const { return count_ > 0; }

  __device__ __forceinline__ void add(int quad, const float* deltas) {
    sums_[quad] += Float4::at(deltas);
  }

  __device__ __forceinline__ void write(const Problem& problem, std::int64_t token, bool woven,
                                        bool bad_id) const {
    const auto& [low, high] = sums_;
    Float4 values =
        activate(problem.activation, woven ? Float4{low[0], low[2], high[0], high[2]} : low);
    if (problem.gated()) values *= woven ? Float4{low[1], low[3], high[1], high[3]} : high;
    if (problem.residual.data != nullptr) values += Quad::widen(residual_, problem.residual.dtype);
    if (bad_id) values = {NAN, NAN, NAN, NAN};
    Quad(problem.out, token, column_, count_).store(values);
  }

 private:
  /// The base product and bias of up to four rows.
  __device__ __forceinline__ static Float4 base(const FinishParams& params, std::int64_t token,
                                                int row, int count) {
    const Products& products = params.products;
    const float* source = products.data + token * products.stride + row;
    // Rows of products are padded, so four values are always there to read.
    const auto read = [&](const float* at) {
      return row % 4 == 0 ? Float4::at(at) : Float4{at[0], at[1], at[2], at[3]};
    };
    Float4 sum = read(source);
#pragma unroll 1
    for (int split = 1; split < products.splits; split += 3) {
      Float4 more[3] = {};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        source += products.split_stride;
        if (split + i < products.splits) more[i] = read(source);
      }
      for (const Float4& part : more) sum += part;
    }
    if (!products.raw) return sum;
    const Problem& problem = params.problem;
    if (problem.weight.scales != nullptr) {
      sum *= Quad({const_cast<float*>(problem.weight.scales)}, 0, row, count).load();
    }
    if (problem.bias.data != nullptr) sum += Quad(problem.bias, 0, row, count).load();
    return sum;
  }

  int column_;
  int count_;
  Float4 sums_[2] = {};
  Quad::Bits residual_ = {};
};

template <class T>
__device__ __forceinline__ void write_outputs(const FinishParams& params, FinishHeader& header,
                                              const Group& group, std::int64_t first_token,
                                              SharedAddress shrunk, Ring ring) {
  const Problem& problem = params.problem;
  const Share& share = header.share;
  const int member = threadIdx.x >> share.threads_per_token_log2;
  const int offset = 4 * (threadIdx.x - (member << share.threads_per_token_log2));
  const bool active = member < group.count;
  const std::int64_t token = first_token + group.tokens[active ? member : 0];

  Pass pass = pass_from(problem, header, share.begin);
  Outputs outputs(params, pass, active, token, offset);
  for (int parity = 0;; parity ^= 1) {
    const bool last = pass.end == share.end;
    Pass next_pass = pass;
    if (!last) next_pass = pass_from(problem, header, pass.end);
    const Outputs next_outputs(params, next_pass, active && !last, token, offset);

    if (group.kind == GroupKind::kAdapter) {
      float* deltas = header.deltas[parity];
      const SharedAddress b = ring.wait_until_full();
      Barrier(header.gathered).wait(0);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        if (run == pass.run_count) break;
        expand_run<T>(share, group, pass.slices[run], pass.run_rows(),
                      b + 16 * run * share.pass_columns, shrunk, deltas + run * share.pass_columns);
      }
      ring.release();
      ring.advance();
      // The deltas are complete, and every thread is done with those of the pass before.
      sync_threads<1>(kOutputThreads);
      if (outputs.exist()) {
        deltas += member * (share.pass_rows + kDeltaSkew) + (pass.woven ? 2 * offset : offset);
        outputs.add(0, deltas);
        if (problem.gated()) outputs.add(1, deltas + (pass.woven ? 4 : share.pass_columns));
      }
    }
    if (outputs.exist()) outputs.write(problem, token, pass.woven, group.kind == GroupKind::kBadId);
    if (last) return;
    pass = next_pass;
    outputs = next_outputs;
  }
}

}  // namespace linfuse::cuda::lora
