#include "cuda/cublaslt/library.h"

#include <map>
#include <mutex>

#include "cuda/common/runtime.h"

namespace linfuse::cuda {

void* Library::open() {
  const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw DeviceError(concat("CUDA's ", name, " is needed for this call and could not be loaded; ",
                             "put it on the library path; in Python, `pip install nvidia-cublas`"));
  }
  return library;
}

const Library& library() {
  static const Library instance;
  return instance;
}

void check_status(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw DeviceError(concat("CUDA's cuBLASLt failed: ", library().status_text(status)));
  }
}

cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<std::uint64_t, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[context_id()];
  if (handle == nullptr) {
    const RelaxedCapture relaxed;  // creating one allocates
    check_status(library().create(&handle));
  }
  return handle;
}

}  // namespace linfuse::cuda
