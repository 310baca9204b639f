// cuBLASLt's functions, which are loaded on first use.
#pragma once

#include <cublasLt.h>
#include <dlfcn.h>

#include "core/check.h"

namespace linfuse::cuda {

struct Library {
  void* handle = open();

  static void* open();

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
  LINFUSE_IMPORT(set_layout, cublasLtMatrixLayoutSetAttribute);
  LINFUSE_IMPORT(init_preference, cublasLtMatmulPreferenceInit_internal);
  LINFUSE_IMPORT(set_preference, cublasLtMatmulPreferenceSetAttribute);
  LINFUSE_IMPORT(heuristic, cublasLtMatmulAlgoGetHeuristic);
  LINFUSE_IMPORT(matmul, cublasLtMatmul);
#undef LINFUSE_IMPORT
};

const Library& library();

void check_status(cublasStatus_t status);

/// One handle per context, for the life of the process.
cublasLtHandle_t current_handle();

}  // namespace linfuse::cuda
