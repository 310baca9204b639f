// Any matmul on cuBLASLt. What it would refuse is copied to padded scratch first, and what it
// cannot fuse is done afterwards, on its raw sums.
#include <algorithm>
#include <optional>

#include "cuda/common/kernels.h"
#include "cuda/common/runtime.h"
#include "cuda/cublaslt/gemm.h"
#include "strided/plain_product.h"
#include "strided/staging.h"

namespace linfuse::cuda {
namespace {

using staging::Block;
using staging::has_plain_rows;

/// The 8-bit tensor cores want K contiguous, and everything in multiples of 16 bytes.
constexpr int kByteGranule = 16;
constexpr std::int64_t kMaxBatches = 1 << 15;

bool has_aligned_rows(const TensorView& tensor) {
  const auto aligned = [&](std::int64_t elements) {
    return elements * size_of(tensor.dtype) % kByteGranule == 0;
  };
  return has_plain_rows(tensor) && is_aligned(tensor.data, kByteGranule) &&
         aligned(column_count(tensor)) &&
         std::ranges::all_of(std::span(tensor.strides).first(tensor.axes - 1), aligned);
}

/// Whether an operand is the same for every matrix, row and column.
bool is_uniform(const TensorView& tensor) {
  return std::ranges::all_of(std::span(tensor.strides).first(tensor.axes),
                             [](std::int64_t stride) { return stride == 0; });
}

/// Whether both scales are aligned vectors, in a product that cuBLASLt is known to take with them.
bool has_row_scales(const MatmulProblem& p, const DeviceInfo& device) {
  const auto is_vector = [](const TensorView& scale, int axis) {
    return scale.data != nullptr && scale.strides[axis] == 1 &&
           is_aligned(scale.data, kByteGranule);
  };
  return takes_row_scales(device) && p.out.axes == 2 && p.out.dtype == DType::kBFloat16 &&
         p.a.dtype == DType::kFloat8E4M3 && p.b.dtype == p.a.dtype && p.n() % kByteGranule == 0 &&
         is_vector(p.scale_a, 0) && is_vector(p.scale_b, 1);
}

/// fp8 that cuBLASLt does not multiply becomes bfloat16, which holds it exactly.
bool widens(const MatmulProblem& p, const DeviceInfo& device) {
  const bool both_e5m2 = p.a.dtype == DType::kFloat8E5M2 && p.b.dtype == DType::kFloat8E5M2;
  return is_fp8(p.a.dtype) && (both_e5m2 || device.capability < 89);
}

/// The scratch of a call, and the steps that use it.
class CublasLtMatmul {
 public:
  CublasLtMatmul(const MatmulProblem& p, const DeviceInfo& device, void* scratch)
      : problem_(p),
        widens_(widens(p, device)),
        bytewise_(size_of(p.a.dtype) == 1 && !widens_),
        row_scales_(has_row_scales(p, device)),
        workspace_bytes_(gemm_workspace_bytes(device)),
        carver_(scratch),
        workspace_(carver_.take<std::byte>(static_cast<std::int64_t>(workspace_bytes_))) {
    fused_ = fuses_epilogue();
    const bool in_place = fused_ || (p.out.dtype == p.sum_dtype() && can_write(p.out));
    // Sums in scratch have whole granules of columns, which takes as many rows of b.
    const int n_multiple = bytewise_ && !in_place ? kByteGranule / size_of(p.sum_dtype()) : 1;
    product_.a = stage(p.a, 1, staged_a_);
    product_.b = stage(p.b, n_multiple, staged_b_);
    if (!in_place) sums_.emplace(carver_, p.out, p.sum_dtype(), 1, n_multiple);
    product_.out = sums_ ? sums_->padded() : p.out;
    if (!fused_) return;
    product_.bias = p.bias;
    product_.scale_a = p.scale_a;
    product_.scale_b = p.scale_b;
  }

  [[nodiscard]] std::size_t scratch_bytes() const { return carver_.bytes(); }

  [[nodiscard]] bool is_one_launch() const { return fused_ && !staged_a_ && !staged_b_; }

  [[nodiscard]] bool falls_back() const {
    return !for_all_gemms([&](const Gemm& gemm) { return has_algorithm(gemm, workspace_bytes_); });
  }

  void run(Stream stream) const {
    if (staged_a_) fill(*staged_a_, problem_.a, stream);
    if (staged_b_) fill(*staged_b_, problem_.b, stream);
    const auto launch = [&](const Gemm& gemm) {
      return try_gemm(gemm, workspace_, workspace_bytes_, stream);
    };
    if (!for_all_gemms(launch)) cuda::run(product_, stream);
    if (!fused_) staging::finish(problem_, sums_ ? sums_->view() : problem_.out, stream);
  }

 private:
  [[nodiscard]] bool can_write(const TensorView& out) const {
    return bytewise_ ? has_aligned_rows(out) : has_plain_rows(out);
  }

  /// Its activations are left out, as they are less exact than ours and need not keep a NaN.
  [[nodiscard]] bool fuses_epilogue() const {
    const MatmulProblem& p = problem_;
    const bool fp8 = bytewise_ && is_fp8(p.a.dtype);
    const bool native_out =
        fp8 ? is_floating(p.out.dtype) : is_floating(p.a.dtype) && p.out.dtype == p.a.dtype;
    // With fp8 inputs and fp32 output, it would want a bfloat16 bias.
    const bool native_bias =
        p.bias.data == nullptr ||
        (p.bias.dtype == p.out.dtype && p.bias.strides[p.bias.axes - 1] == 1 &&
         is_aligned(p.bias.data, kByteGranule) && !(fp8 && p.out.dtype == DType::kFloat32));
    const auto native_scale = [&](const TensorView& scale) {
      return scale.data == nullptr ||
             (fp8 && is_uniform(scale) && is_aligned(scale.data, kByteGranule));
    };
    return p.activation == Activation::kNone && native_out && native_bias &&
           (row_scales_ || (native_scale(p.scale_a) && native_scale(p.scale_b))) &&
           can_write(p.out);
  }

  TensorView stage(const TensorView& operand, int row_multiple, std::optional<Block>& block) {
    const bool readable = bytewise_
                              ? has_aligned_rows(operand) && row_count(operand) % row_multiple == 0
                              : has_plain_rows(operand) || has_plain_rows(transposed(operand));
    if (readable && !widens_) return operand;
    return block
        .emplace(carver_, operand, widens_ ? DType::kBFloat16 : operand.dtype, row_multiple,
                 bytewise_ ? kByteGranule : 1)
        .padded();
  }

  static void fill(const Block& block, const TensorView& operand, Stream stream) {
    if (block.padded().sizes != block.view().sizes) {
      check(cudaMemsetAsync(block.view().data, 0, block.bytes(), static_cast<cudaStream_t>(stream)),
            "clearing scratch");
    }
    block.fill(operand, stream);
  }

  /// One launch takes the longest batch axis, and the others are stepped through here, until
  /// `holds` gives false.
  template <class Holds>
  [[nodiscard]] bool for_all_gemms(const Holds& holds) const {
    const int batch_axes = product_.out.axes - 2;
    const auto sizes = std::span(product_.out.sizes).first(batch_axes);
    const auto axis = static_cast<int>(std::ranges::max_element(sizes) - sizes.begin());
    const std::int64_t length = batch_axes > 0 ? sizes[axis] : 1;
    for (std::int64_t outer = 0; outer < batch_count(product_.out) / length; ++outer) {
      for (std::int64_t first = 0; first < length; first += kMaxBatches) {
        const auto operand = [&](const TensorView& tensor) {
          const TensorView matrix =
              matrix_of(batch_axes > 0 ? without_axis(tensor, axis) : tensor, outer);
          const std::int64_t step = batch_axes > 0 ? tensor.strides[axis] : 0;
          const bool flipped = !has_plain_rows(matrix);
          return Gemm::Operand{
              {static_cast<std::byte*>(matrix.data) + first * step * size_of(matrix.dtype),
               matrix.strides[flipped ? 1 : 0], matrix.dtype},
              flipped,
              step};
        };
        const Gemm gemm{.tokens = row_count(product_.out),
                        .n = column_count(product_.out),
                        .k = column_count(product_.a),
                        .x = operand(product_.a),
                        .weight = operand(product_.b),
                        .out = operand(product_.out),
                        .batches = static_cast<int>(std::min(length - first, kMaxBatches)),
                        .bias = product_.bias.data,
                        .x_scale = product_.scale_a.data,
                        .weight_scale = product_.scale_b.data,
                        .row_scales = fused_ && row_scales_,
                        .fast_accum = problem_.fast_accum,
                        .allow_tf32 = problem_.allow_tf32};
        if (!holds(gemm)) return false;
      }
    }
    return true;
  }

  const MatmulProblem& problem_;
  bool widens_;
  bool bytewise_;
  bool row_scales_;
  bool fused_ = false;
  std::size_t workspace_bytes_;
  ScratchCarver carver_;
  void* workspace_;
  std::optional<Block> staged_a_;
  std::optional<Block> staged_b_;
  std::optional<Block> sums_;
  /// What cuBLASLt is asked for, and the plain kernel does if it has no algorithm.
  PlainProduct product_;
};

Offer offer(const MatmulProblem& problem, const DeviceInfo& device) {
  if (problem.k() == 0) return refuse("needs at least one input");
  const CublasLtMatmul call(problem, device, nullptr);
  return {.scratch_bytes = call.scratch_bytes(), .is_one_launch = call.is_one_launch()};
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
         void* scratch, Stream stream) {
  const DeviceScope scope(problem.device.index);
  CublasLtMatmul(problem, device, scratch).run(stream);
}

bool falls_back(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/) {
  const DeviceScope scope(problem.device.index);
  return CublasLtMatmul(problem, device, nullptr).falls_back();
}

}  // namespace

const MatmulKernel kMatmulCublasLt{"cuda_cublaslt", DeviceType::kCuda, offer, run, falls_back};

}  // namespace linfuse::cuda
