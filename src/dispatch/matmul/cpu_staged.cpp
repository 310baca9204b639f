// Any matmul on the CPU's tuned kernels. bfloat16 holds every int8 and fp8 value exactly.
#include <optional>

#include "cpu/column_product.h"
#include "dispatch/matmul/as_layer.h"
#include "dispatch/matmul/kernels.h"
#include "strided/staging.h"

namespace linfuse::cpu {
namespace {

/// This many int8 products sum to at most 2^24, and so are exact in fp32 in any order.
constexpr std::int64_t kExactRun = 1024;

/// Whether b is stored [K, N], and wide enough for vectors along N.
bool suits_columns(const MatmulProblem& p) {
  constexpr std::int64_t kLeastColumns = 8;
  return is_floating(p.b.dtype) && !staging::has_plain_rows(p.b) &&
         p.b.strides[p.b.axes - 2] == 1 && p.n() >= kLeastColumns;
}

/// The scratch of a call, and the steps that use it.
class StagedMatmul {
 public:
  StagedMatmul(const MatmulProblem& p, const DeviceInfo& device, void* scratch)
      : problem_(p), device_(device), carver_(scratch) {
    if (suits_columns(p)) {
      a_ = stage(p.a, DType::kFloat32, staged_a_);
      sums_ = sums_for(p.out.dtype == DType::kFloat32);
      return;
    }
    const DType working = is_floating(p.a.dtype) ? p.a.dtype : DType::kBFloat16;
    a_ = stage(p.a, working, staged_a_);
    b_ = stage(p.b, working, staged_b_);
    sums_ = sums_for(p.out.dtype == p.sum_dtype() ||
                     (!integer() && is_floating(p.out.dtype) && !staging::has_epilogue(p)));
    if (integer()) run_sums_ = staging::Block(carver_, matrix_of(p.out, 0), DType::kFloat32).view();
    layer_scratch_ = carver_.take<std::byte>(0);
  }

  [[nodiscard]] Offer offer() const {
    // The first run is the longest, and the CPU's scratch grows with K.
    Offer offer = suits_columns(problem_) ? Offer{} : offer_as(layer(0, 0), device_);
    offer.scratch_bytes += carver_.bytes();
    return offer;
  }

  void run(const Tiling& tiling) const {
    if (staged_a_) staged_a_->fill(problem_.a, nullptr);
    if (staged_b_) staged_b_->fill(problem_.b, nullptr);
    if (suits_columns(problem_)) {
      multiply_by_columns(a_, transposed(problem_.b), sums_, device_.processors);
    } else {
      multiply_as_layers(tiling);
    }
    staging::finish(problem_, sums_, nullptr);
  }

 private:
  [[nodiscard]] bool integer() const { return problem_.a.dtype == DType::kInt8; }
  [[nodiscard]] std::int64_t run_length() const { return integer() ? kExactRun : problem_.k(); }

  TensorView stage(const TensorView& operand, DType dtype, std::optional<staging::Block>& block) {
    if (operand.dtype == dtype && staging::has_plain_rows(operand)) return operand;
    return block.emplace(carver_, operand, dtype).view();
  }

  TensorView sums_for(bool out_has_their_type) {
    if (out_has_their_type && staging::has_plain_rows(problem_.out)) return problem_.out;
    return staging::Block(carver_, problem_.out, problem_.sum_dtype()).view();
  }

  void multiply_as_layers(const Tiling& tiling) const {
    for (std::int64_t batch = 0; batch < batch_count(sums_); ++batch) {
      for (std::int64_t first = 0; first < problem_.k(); first += run_length()) {
        tiling.layer->run(layer(batch, first), device_, tiling, layer_scratch_, nullptr);
        if (integer()) add_run(matrix_of(sums_, batch), first == 0);
      }
    }
  }

  [[nodiscard]] Problem layer(std::int64_t batch, std::int64_t first) const {
    return layer_of(column_range(matrix_of(a_, batch), first, run_length()),
                    column_range(matrix_of(b_, batch), first, run_length()),
                    integer() ? run_sums_ : matrix_of(sums_, batch));
  }

  void add_run(const TensorView& total, bool first) const {
    const Rows totals = rows_of(total);
    const Rows parts = rows_of(run_sums_);
    for (std::int64_t row = 0; row < problem_.m(); ++row) {
      auto* sums = reinterpret_cast<std::uint32_t*>(totals.row(row));  // unsigned, so it may wrap
      const auto* part = reinterpret_cast<const float*>(parts.row(row));
      for (std::int64_t column = 0; column < problem_.n(); ++column) {
        sums[column] = (first ? 0 : sums[column]) + static_cast<std::int32_t>(part[column]);
      }
    }
  }

  const MatmulProblem& problem_;
  const DeviceInfo& device_;
  ScratchCarver carver_;
  std::optional<staging::Block> staged_a_;
  std::optional<staging::Block> staged_b_;
  TensorView a_;
  TensorView b_;
  TensorView sums_;
  TensorView run_sums_;
  void* layer_scratch_ = nullptr;  ///< the rest
};

Offer offer(const MatmulProblem& problem, const DeviceInfo& device) {
  if (problem.k() == 0) return refuse("needs at least one input");
  return StagedMatmul(problem, device, nullptr).offer();
}

void run(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& tiling,
         void* scratch, Stream /*stream*/) {
  StagedMatmul(problem, device, scratch).run(tiling);
}

}  // namespace

const MatmulKernel kMatmulStaged{"cpu_staged", DeviceType::kCpu, offer, run};

}  // namespace linfuse::cpu
