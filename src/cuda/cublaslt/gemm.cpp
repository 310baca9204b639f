#include "cuda/cublaslt/gemm.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/check.h"
#include "cuda/runtime.h"

namespace linfuse::cuda {
namespace {

void* open_library() {
  const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw DeviceError(concat("CUDA's ", name, " is needed for this call and could not be loaded; ",
                             "put it on the library path, or install a PyTorch that brings it"));
  }
  return library;
}

struct Library {
  void* handle = open_library();

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(handle, name);
    if (symbol == nullptr) throw DeviceError(concat("CUDA's cuBLASLt lacks ", name));
    return reinterpret_cast<Function*>(symbol);
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are names
#define LINFUSE_IMPORT(member, name) decltype(&(name)) member = find<decltype(name)>(#name)
  LINFUSE_IMPORT(create, cublasLtCreate);
  LINFUSE_IMPORT(status_text, cublasLtGetStatusString);
  LINFUSE_IMPORT(init_operation, cublasLtMatmulDescInit_internal);
  LINFUSE_IMPORT(set_operation, cublasLtMatmulDescSetAttribute);
  LINFUSE_IMPORT(init_layout, cublasLtMatrixLayoutInit_internal);
  LINFUSE_IMPORT(init_preference, cublasLtMatmulPreferenceInit_internal);
  LINFUSE_IMPORT(set_preference, cublasLtMatmulPreferenceSetAttribute);
  LINFUSE_IMPORT(heuristic, cublasLtMatmulAlgoGetHeuristic);
  LINFUSE_IMPORT(matmul, cublasLtMatmul);
#undef LINFUSE_IMPORT
};

const Library& library() {
  static const Library instance;
  return instance;
}

void check_status(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw DeviceError(concat("CUDA's cuBLASLt failed: ", library().status_text(status)));
  }
}

/// One handle per device, for the life of the process.
cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) {
    // Creating one allocates, which a graph capture would otherwise forbid.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing a capture");
    const cublasStatus_t status = library().create(&handle);
    check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring a capture");
    check_status(status);
  }
  return handle;
}

/// cuBLASLt is column-major, so a row-major [rows, columns] is its [columns, rows].
cublasLtMatrixLayoutOpaque_t layout_of(const Rows& matrix, std::int64_t rows,
                                       std::int64_t columns) {
  const cudaDataType type = matrix.dtype == DType::kFloat32   ? CUDA_R_32F
                            : matrix.dtype == DType::kFloat16 ? CUDA_R_16F
                                                              : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout{};
  check_status(library().init_layout(&layout, sizeof layout, type, columns, rows, matrix.stride));
  return layout;
}

std::uint32_t alignment_of(const Rows& matrix) {
  std::uint32_t bytes = 256;
  while (!matrix.aligned_to(static_cast<int>(bytes))) bytes /= 2;
  return bytes;
}

cublasLtMatmulPreferenceOpaque_t preference_for(const Gemm& gemm, std::uint64_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_status(library().init_preference(&preference, sizeof preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_status(library().set_preference(&preference, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other schemes add K splits in the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Unless told, it takes every matrix to be aligned to 256 bytes.
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.weight));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.x));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(gemm.out));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm.out));
  return preference;
}

}  // namespace

std::size_t gemm_workspace_bytes(const DeviceInfo& device) {
  return std::size_t{device.capability >= 90 ? 32U : 4U} << 20U;
}

bool try_gemm(const Gemm& gemm, void* workspace, std::size_t workspace_bytes, Stream stream) {
  // It cannot describe rows that overlap, as those of a broadcast view do, and some of its kernels
  // step through a tile with 32-bit offsets.
  constexpr std::int64_t kMaxStride = 1 << 22;
  if (std::min(gemm.x.stride, gemm.weight.stride) < gemm.k ||
      std::max({gemm.x.stride, gemm.weight.stride, gemm.out.stride}) > kMaxStride) {
    return false;
  }
  const Library& lt = library();
  cublasLtMatmulDescOpaque_t operation{};
  check_status(lt.init_operation(&operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check_status(
      lt.set_operation(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed));
  auto weight = layout_of(gemm.weight, gemm.n, gemm.k);
  auto x = layout_of(gemm.x, gemm.tokens, gemm.k);
  auto out = layout_of(gemm.out, gemm.tokens, gemm.n);
  auto preference = preference_for(gemm, workspace_bytes);

  auto* const handle = current_handle();
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      lt.heuristic(handle, &operation, &weight, &x, &out, &out, &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_status(status);
  if (found == 0) return false;
  const float one = 1.0F;
  const float zero = 0.0F;
  const cublasStatus_t launched =
      lt.matmul(handle, &operation, &one, gemm.weight.data, &weight, gemm.x.data, &x, &zero,
                gemm.out.data, &out, gemm.out.data, &out, &best.algo, workspace, workspace_bytes,
                static_cast<cudaStream_t>(stream));
  if (launched == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check_status(launched);
  return true;
}

}  // namespace linfuse::cuda
