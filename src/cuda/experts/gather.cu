#include "cuda/common/grid.cuh"
#include "cuda/common/prologue.h"
#include "cuda/common/warp.cuh"
#include "cuda/experts/gather.h"
#include "cuda/ptx/overlap.cuh"

namespace linfuse::cuda::experts {
namespace {

struct Copy {
  Rows from;
  Rows to;  ///< empty if it is not wanted
};

struct Params {
  const Member* members;
  int choices;
  Copy x;
  Copy codes;
  Copy scales;
  int groups;  ///< 0 if a token has one scale
  Rows blank;
};

__device__ __forceinline__ void copy_row(const Copy& copy, int token, int place) {
  constexpr int kAtOnce = 8;
  const auto* from = reinterpret_cast<const uint4*>(copy.from.row(token));
  auto* to = reinterpret_cast<uint4*>(copy.to.row(place));
  const auto pieces = static_cast<int>(copy.to.stride_bytes() / 16);
  for (int first = lane_index(); first < pieces; first += 32 * kAtOnce) {
    uint4 held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) held[i] = from[min(first + 32 * i, pieces - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + 32 * i < pieces) to[first + 32 * i] = held[i];
    }
  }
}

__device__ __forceinline__ float& scale_at(const Rows& scales, int groups, int group, int token) {
  return static_cast<float*>(
      scales.data)[groups > 0 ? group * scales.stride + scale_place(token) : token];
}

/// A warp for each place.
__global__ void gather_kernel(const __grid_constant__ Params params) {
  wait_for_predecessor();
  release_successor();
  const int place = blockIdx.x * (kPlainThreads / 32) + threadIdx.x / 32;
  const int pair = params.members[place].pair;
  const int token = pair / params.choices;
  if (pair >= 0) {
    copy_row(params.x, token, place);
    copy_row(params.codes, token, place);
  } else if (params.blank.data != nullptr) {
    for (int piece = lane_index(); piece < params.blank.stride_bytes() / 16; piece += 32) {
      reinterpret_cast<uint4*>(params.blank.row(place))[piece] = {};
    }
  }
  if (params.scales.to.data == nullptr) return;
  for (int group = lane_index(); group < max(params.groups, 1); group += 32) {
    scale_at(params.scales.to, params.groups, group, place) =
        pair >= 0 ? scale_at(params.scales.from, params.groups, group, token) : 0.0F;
  }
}

}  // namespace

Problem carve_sorted(const Problem& up, const Routing& routing, ScratchCarver& carver) {
  Problem sorted = up;
  sorted.tokens = routing.place_count;
  sorted.x = {nullptr, 0, up.x.dtype};
  if (!up.weight.quantizes_inputs || up.has_adapters()) {
    sorted.x.stride = round_up(up.k, 8);
    sorted.x.data = carver.take<std::uint16_t>(sorted.tokens * sorted.x.stride);
  }
  sorted.base = up.weight.quantizes_inputs ? carve_codes(sorted, carver) : BaseInputs{sorted.x};
  return sorted;
}

void launch_gather(const Problem& up, const Problem& sorted, const Routing& routing, int choices,
                   const Rows& blank, Stream stream) {
  Params params{
      .members = routing.members, .choices = choices, .x = {up.x, sorted.x}, .blank = blank};
  if (up.weight.quantizes_inputs) {
    params.codes = {up.base.values, sorted.base.values};
    params.scales = {up.base.scales, sorted.base.scales};
    params.groups = up.weight.grouped() ? static_cast<int>(ceil_div(up.k, kInputGroup)) : 0;
  }
  launch(gather_kernel, {dim3(routing.place_count / (kPlainThreads / 32)), kPlainThreads, 0, true},
         params, stream);
}

}  // namespace linfuse::cuda::experts
