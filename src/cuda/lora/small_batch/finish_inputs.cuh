// The warps of a finish block that bring the expand's operands into shared memory.
#pragma once

#include "cuda/common/float4.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/lora/small_batch/finish_work.cuh"
#include "cuda/lora/small_batch/routing.cuh"
#include "cuda/lora/spill.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::lora::small_batch {

/// The pool owns B, so this runs ahead while the stream kernel is still at work.
template <bool kSliced>
__device__ __forceinline__ void copy_b(const Problem& problem, const FinishHeader& header,
                                       const Segment& segment, Ring ring) {
  const Share& share = header.share;
  for_each_strip<kSliced>(problem, header, [&](const Strip& strip) {
    for_each_pass(share, strip, [&](int first, int columns) {
      const SharedAddress stage = ring.wait_until_empty();
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        if (run == strip.run_count) break;
        const SliceEntry entry = segment.slices[strip.slices[run]];
        const int* bounds = header.slice_bounds + strip.slices[run];
        const BLayout layout = b_layout(DeviceType::kCuda, bounds[1] - bounds[0], entry.rank);
        const int row = strip.first_rows[run] + strip.run_rows(first) - bounds[0];
        const std::byte* source = entry.b + 2 * layout.index(row, 0);
        SharedAddress destination = stage + 16 * run * share.pass_columns;
#pragma unroll 1
        for (int r = 0; r < entry.rank; r += kFactorPadding) {
          copy_run_async(destination, source, 16 * strip.run_rows(columns), ring.full());
          source += 2 * layout.rank_stride;
          destination += 16 * share.pass_rows;
        }
      }
      arrive_after_runs(ring.full());
      ring.advance();
    });
  });
  wait_for_copies();
}

/// Sums x · Aᵀ over its K chunks, in order, and rounds it for the tensor cores.
template <class T>
__device__ __forceinline__ void gather_shrunk(const FinishParams& params, FinishHeader& header,
                                              const Segment& segment, std::int64_t first_token,
                                              std::uint16_t* shrunk) {
  const int chunks = choose_chunks(header.routing.units, params.shrunk).count;
  const unsigned quads = segment.units * (kUnitRanks / 4);
  for (unsigned index = threadIdx.x - kOutputThreads; index < segment.count * quads;
       index += kGatherThreads) {
    const unsigned member = index / quads;
    const unsigned r = (index - member * quads) * 4;
    const float* source =
        params.shrunk.unit(first_token + segment.tokens[member], r / kUnitRanks) + r % kUnitRanks;
    auto* destination = reinterpret_cast<uint2*>(shrunk + member * header.share.shrunk_pitch + r);
    wait_for_predecessor();
    Float4 sum = Float4::at(source);
    Float4 rest[kMaxChunks - 1] = {};
#pragma unroll
    for (int chunk = 1; chunk < kMaxChunks; ++chunk) {
      if (chunk < chunks) rest[chunk - 1] = Float4::at(source + chunk * kUnitRanks);
    }
#pragma unroll
    for (const Float4& part : rest) sum += part;
    if constexpr (kMaySpill<T>) {
      std::uint32_t bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bits[i] = round_or_spill<T>(sum[i]);
        if (bits[i] == kSpilled) atomicMax(&header.spilled_chunks, chunks);
      }
      *destination = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
    } else {
      *destination = {pack_pair<T>(sum[0], sum[1]), pack_pair<T>(sum[2], sum[3])};
    }
  }
  Barrier(header.gathered).arrive();
}

}  // namespace linfuse::cuda::lora::small_batch
