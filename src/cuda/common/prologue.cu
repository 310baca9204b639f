#include <algorithm>

#include "cuda/common/prologue_kernel.cuh"
#include "cuda/common/runtime.h"

namespace linfuse::cuda {
namespace prologue {
namespace {

constexpr int kReorderThreads = 256;
/// A longer row is put in order a window at a time.
constexpr int kWindowPlaces = 16384;
/// Vectors are indexed in 32 bits.
constexpr std::int64_t kMaxVectorInputs = 1 << 29;

/// It scatters within shared memory, where two bytes do not cost a whole sector.
__global__ void __launch_bounds__(kReorderThreads)
    reorder_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ uint4 window[];
  release_successor();
  wait_for_predecessor();
  const auto* x = reinterpret_cast<const std::uint16_t*>(problem.x.row(blockIdx.x));
  auto* placed = reinterpret_cast<uint4*>(problem.base.values.row(blockIdx.x));
  const auto places = static_cast<int>(problem.weight.place_count);
  for (int first = 0; first < places; first += kWindowPlaces) {
    const unsigned count = min(places - first, kWindowPlaces);
    for (int piece = threadIdx.x; piece < count / 8; piece += kReorderThreads) window[piece] = {};
    __syncthreads();  // the inputs wait for the zeros of places that have none
#pragma unroll 8
    for (int input = threadIdx.x; input < problem.k; input += kReorderThreads) {
      const unsigned place = problem.weight.places[input] - first;
      const std::uint16_t value = x[input];
      if (place < count) reinterpret_cast<std::uint16_t*>(window)[place] = value;
    }
    __syncthreads();  // all wait for a whole window
    for (int piece = threadIdx.x; piece < count / 8; piece += kReorderThreads) {
      placed[first / 8 + piece] = window[piece];
    }
  }
}

using KernelPointer = void (*)(Params);

template <class T, class W>
KernelPointer kernel_for(const WeightData& weight, bool quantizes) {
  using X = Vectors<T>;
  KernelPointer chosen = nullptr;
  if constexpr (Held<X, W>::kNorms) chosen = kernel<X, W>;
  if (!quantizes) return chosen;
  if (weight.grouped()) return kernel<X, W, Format::kFp8, true>;
  with_format(weight.format, [&]<Format kFormat>(std::integral_constant<Format, kFormat>) {
    if constexpr (info_of(kFormat).quantizes_inputs) chosen = kernel<X, W, kFormat>;
  });
  return chosen;
}

template <class T>
KernelPointer kernel_for(const Problem& problem, bool quantizes) {
  if (!problem.has_norm()) return kernel_for<T, NoNorm>(problem.weight, quantizes);
  return problem.norm.weight.dtype == DType::kFloat32
             ? kernel_for<T, Vectors<float>>(problem.weight, quantizes)
             : kernel_for<T, Vectors<T>>(problem.weight, quantizes);
}

KernelPointer vector_kernel(const Problem& problem, bool quantizes) {
  return problem.x.dtype == DType::kFloat16 ? kernel_for<Half>(problem, quantizes)
                                            : kernel_for<BFloat16>(problem, quantizes);
}

bool norms_in_vectors(const Problem& problem) {
  const NormData& norm = problem.norm;
  const DType dtype = problem.x.dtype;
  return dtype != DType::kFloat32 && problem.k % kPieceInputs == 0 &&
         problem.k <= kMaxVectorInputs &&
         (norm.weight.dtype == dtype || norm.weight.dtype == DType::kFloat32) &&
         problem.x.aligned_to(16) && is_aligned(norm.weight.data, 16) &&
         norm.residual.aligned_to(16) && norm.sum.aligned_to(16);
}

/// The norm's block depends on K alone, and so do its bits. Without one, few tokens get large
/// blocks, which end sooner, and many get small ones, which keep more bytes in flight.
void launch_by_token(KernelPointer chosen, const Problem& problem, const Params& params,
                     Stream stream) {
  constexpr int kManyTokens = 512;
  const int pieces = held_pieces(problem.has_norm() || problem.tokens <= kManyTokens);
  const std::int64_t threads = round_up(ceil_div(problem.k, pieces * kPieceInputs), 32);
  launch(chosen,
         {dim3(static_cast<unsigned>(problem.tokens)),
          static_cast<int>(std::min<std::int64_t>(threads, kMaxThreads)), 32 * sizeof(uint2), true},
         params, stream);
}

}  // namespace
}  // namespace prologue

void run(const Normalization& job, Stream stream) {
  using namespace prologue;
  static_assert(Normalization::kRowStep == kPieceInputs);
  const Problem& problem = job.problem;
  const DeviceScope scope(problem.device.index);
  launch_by_token(
      norms_in_vectors(problem) ? vector_kernel(problem, false) : kernel<Elements, Elements>,
      problem, {problem.k, problem.x, problem.norm, problem.out}, stream);
}

BaseInputs carve_codes(const Problem& problem, ScratchCarver& carver) {
  const std::int64_t row_bytes = round_up(problem.k, kRunBytes);
  const Rows codes{carver.take<std::byte>(problem.tokens * row_bytes), row_bytes, DType::kInt8};
  if (!problem.weight.grouped()) return {codes, {carver.take<float>(problem.tokens), 1}};
  const std::int64_t stride = round_up(problem.tokens, 16);
  const std::int64_t count = ceil_div(problem.k, kInputGroup) * stride + kScaleOverhang;
  return {codes, {carver.take<float>(count), stride}};
}

Prologue::Prologue(const Problem& problem, Wanted wanted, ScratchCarver& carver)
    : has_base_(wanted.base && !problem.weight.borrowed),
      quantizes_(has_base_ && problem.weight.quantizes_inputs),
      reorders_(has_base_ && problem.weight.places != nullptr),
      by_element_(problem.has_norm() ? !prologue::norms_in_vectors(problem) : wanted.copy),
      writes_x_(by_element_ || (problem.has_norm() && (!quantizes_ || problem.has_adapters()))) {
  const auto take = [&](std::int64_t stride, DType dtype) {
    return Rows{carver.take<std::byte>(problem.tokens * stride * size_of(dtype)), stride, dtype};
  };
  if (writes_x_) x_ = take(round_up(problem.k, prologue::kPieceInputs), problem.x.dtype);
  if (reorders_) base_.values = take(problem.weight.place_count, problem.x.dtype);
  if (quantizes_) base_ = carve_codes(problem, carver);
}

Problem Prologue::rest_of(Problem problem) const {
  problem.norm = {};
  if (writes_x_) problem.x = x_;
  if (has_base_) problem.base = quantizes_ || reorders_ ? base_ : BaseInputs{problem.x};
  return problem;
}

void Prologue::run_beside(const Problem& problem, Stream stream) const {
  using namespace prologue;
  launch_by_token(vector_kernel(problem, true), problem,
                  {problem.k, problem.x, {}, {}, base_, problem.weight.input_scale, true}, stream);
}

Problem Prologue::run(const Problem& problem, Stream stream) const {
  using namespace prologue;
  const Problem rest = rest_of(problem);
  if (by_element_) {
    launch_by_token(problem.has_norm() ? kernel<Elements, Elements> : kernel<Elements, NoNorm>,
                    problem, {problem.k, problem.x, problem.norm, x_}, stream);
  }
  if (const Problem& next = by_element_ ? rest : problem; quantizes_ || next.has_norm()) {
    launch_by_token(
        vector_kernel(next, quantizes_), next,
        {next.k, next.x, next.norm, by_element_ ? Rows{} : x_, base_, next.weight.input_scale},
        stream);
  }
  if (reorders_) {
    const auto places = static_cast<int>(problem.weight.place_count);
    launch(reorder_kernel,
           {dim3(static_cast<unsigned>(problem.tokens)), kReorderThreads,
            2 * std::min(places, kWindowPlaces), true},
           rest, stream);
  }
  return rest;
}

}  // namespace linfuse::cuda
