#include "cuda/cublaslt/gemm.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "cuda/cublaslt/library.h"

namespace linfuse::cuda {
namespace {

cudaDataType data_type_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return CUDA_R_16F;
    case DType::kBFloat16: return CUDA_R_16BF;
    case DType::kInt8: return CUDA_R_8I;
    case DType::kInt32: return CUDA_R_32I;
    case DType::kFloat8E4M3: return CUDA_R_8F_E4M3;
    case DType::kFloat8E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

std::uint32_t alignment_of(const void* data, std::int64_t steps = 0) {
  const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(data) | steps | 256U;
  return static_cast<std::uint32_t>(bits & -bits);
}

/// All that cuBLASLt is told of a matrix. It is column-major, so a row-major [rows, columns] is its
/// [columns, rows].
struct Layout {
  Layout(const Gemm::Operand& operand, std::int64_t rows, std::int64_t columns)
      : dtype(operand.rows.dtype),
        transposed(operand.transposed),
        inner(transposed ? rows : columns),
        outer(transposed ? columns : rows),
        stride(operand.rows.stride),
        batch_stride(operand.batch_stride),
        alignment(alignment_of(operand.rows.data, (stride | batch_stride) * size_of(dtype))) {}

  /// It cannot describe rows that overlap, as those of a broadcast view do, and some of its kernels
  /// step through a tile with 32-bit offsets.
  [[nodiscard]] bool supported() const { return inner <= stride && stride <= (1 << 22); }

  [[nodiscard]] cublasLtMatrixLayoutOpaque_t describe(int batches) const {
    const Library& lt = library();
    cublasLtMatrixLayoutOpaque_t layout{};
    check_status(lt.init_layout(&layout, sizeof layout, data_type_of(dtype), inner, outer, stride));
    if (batches > 1) {
      check_status(
          lt.set_layout(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches, sizeof batches));
      check_status(lt.set_layout(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                 &batch_stride, sizeof batch_stride));
    }
    return layout;
  }

  // NOLINTNEXTLINE(modernize-use-nullptr,readability-implicit-bool-conversion): in generated code
  auto operator<=>(const Layout&) const = default;

  DType dtype;
  bool transposed;
  std::int64_t inner;
  std::int64_t outer;
  std::int64_t stride;
  std::int64_t batch_stride;
  std::uint32_t alignment;
};

/// Everything that the choice of an algorithm depends on.
struct PlanKey {
  Layout weight;
  Layout x;
  Layout out;
  int batches;
  std::uint32_t bias_alignment;  ///< 0 without a bias
  bool scales_x;
  bool scales_weight;
  bool row_scales;
  bool fast_accum;
  bool allow_tf32;
  std::uint64_t workspace_bytes;
  std::uintptr_t handle = 0;  ///< stands for the context

  // NOLINTNEXTLINE(modernize-use-nullptr,readability-implicit-bool-conversion): in generated code
  auto operator<=>(const PlanKey&) const = default;
};

cublasLtMatmulDescOpaque_t operation_of(const Gemm& gemm) {
  const DType in = gemm.x.rows.dtype;
  cublasComputeType_t compute = in == DType::kInt8 ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F;
  if (in == DType::kFloat32 && gemm.allow_tf32) compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  cublasLtMatmulDescOpaque_t operation{};
  check_status(library().init_operation(&operation, sizeof operation, compute,
                                        in == DType::kInt8 ? CUDA_R_32I : CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check_status(library().set_operation(&operation, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.weight.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  }
  if (gemm.weight_scale != nullptr) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.weight_scale);
  if (gemm.x_scale != nullptr) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.x_scale);
  if (gemm.row_scales) {
    const std::int32_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
  }
  if (is_fp8(in) && gemm.fast_accum) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  return operation;
}

cublasLtMatmulPreferenceOpaque_t preference_for(const PlanKey& key) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_status(library().init_preference(&preference, sizeof preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_status(library().set_preference(&preference, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, key.workspace_bytes);
  // The other schemes add K splits in the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Unless told, it takes every matrix to be aligned to 256 bytes.
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, key.weight.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, key.x.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, key.out.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, key.out.alignment);
  return preference;
}

using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

template <class Search>
Algorithm cached_algorithm(const PlanKey& key, const Search& search) {
  constexpr std::size_t kMaxPlans = 8192;
  static std::mutex mutex;
  static std::map<PlanKey, Algorithm> plans;
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMaxPlans) plans.clear();
  return plans.emplace(key, search()).first->second;
}

/// A product as cuBLASLt is told of it.
struct Description {
  Description(const Gemm& gemm, std::size_t workspace_bytes)
      : key{.weight = {gemm.weight, gemm.n, gemm.k},
            .x = {gemm.x, gemm.tokens, gemm.k},
            .out = {gemm.out, gemm.tokens, gemm.n},
            .batches = gemm.batches,
            .bias_alignment = gemm.bias != nullptr ? alignment_of(gemm.bias) : 0,
            .scales_x = gemm.x_scale != nullptr,
            .scales_weight = gemm.weight_scale != nullptr,
            .row_scales = gemm.row_scales,
            .fast_accum = gemm.fast_accum,
            .allow_tf32 = gemm.allow_tf32,
            .workspace_bytes = workspace_bytes} {
    if (!key.weight.supported() || !key.x.supported() || !key.out.supported()) return;
    handle = current_handle();
    key.handle = reinterpret_cast<std::uintptr_t>(handle);
    operation = operation_of(gemm);
    weight = key.weight.describe(gemm.batches);
    x = key.x.describe(gemm.batches);
    out = key.out.describe(gemm.batches);
    algorithm = cached_algorithm(key, [&] { return search(); });
  }

  Algorithm search() {
    auto preference = preference_for(key);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = library().heuristic(handle, &operation, &weight, &x, &out, &out,
                                                      &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_status(status);
    return found > 0 ? Algorithm(best.algo) : std::nullopt;
  }

  PlanKey key;
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t weight{};
  cublasLtMatrixLayoutOpaque_t x{};
  cublasLtMatrixLayoutOpaque_t out{};
  Algorithm algorithm;
};

}  // namespace

bool takes_row_scales(const DeviceInfo& device) { return device.capability == 90; }

std::size_t gemm_workspace_bytes(const DeviceInfo& device) {
  return std::size_t{device.capability >= 90 ? 32U : 4U} << 20U;
}

bool has_algorithm(const Gemm& gemm, std::size_t workspace_bytes) {
  return Description(gemm, workspace_bytes).algorithm.has_value();
}

bool try_gemm(const Gemm& gemm, void* workspace, std::size_t workspace_bytes, Stream stream) {
  auto [key, handle, operation, weight, x, out, algorithm] = Description(gemm, workspace_bytes);
  if (!algorithm) return false;

  const std::int32_t integer_one = 1;
  const float real_one = 1.0F;
  const std::int32_t zero = 0;  // the same bits in either type
  const void* one =
      key.x.dtype == DType::kInt8 ? static_cast<const void*>(&integer_one) : &real_one;
  const cublasStatus_t launched =
      library().matmul(handle, &operation, one, gemm.weight.rows.data, &weight, gemm.x.rows.data,
                       &x, &zero, gemm.out.rows.data, &out, gemm.out.rows.data, &out, &*algorithm,
                       workspace, workspace_bytes, static_cast<cudaStream_t>(stream));
  if (launched == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check_status(launched);
  return true;
}

}  // namespace linfuse::cuda
