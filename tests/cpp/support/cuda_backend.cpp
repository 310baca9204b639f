#include "support/backend.h"

#ifdef LINFUSE_WITH_CUDA
#include <cuda_runtime_api.h>

#include <memory>

namespace linfuse::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw DeviceError(cudaGetErrorString(status));
}

class CudaBackend final : public Backend {
 public:
  // Non-blocking, so that work sent to the default stream by mistake is not ordered with it.
  CudaBackend() : Backend({DeviceType::kCuda, 0}) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  [[nodiscard]] Stream stream() const override { return stream_; }
  void fill(void* destination, int byte, std::size_t bytes) override {
    check(cudaMemsetAsync(destination, byte, bytes, stream_));
  }
  void upload(void* destination, const void* source, std::size_t bytes) override {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, stream_));
    check(cudaStreamSynchronize(stream_));
  }
  void download(void* destination, const void* source, std::size_t bytes) override {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  std::function<void()> capture(const std::function<void()>& launch) override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    try {
      launch();
    } catch (...) {
      cudaStreamEndCapture(stream_, &graph);  // or every later test would fail too
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    check(cudaGraphDestroy(graph));
    const std::shared_ptr<CUgraphExec_st> owner(instance, cudaGraphExecDestroy);
    return [this, owner] { check(cudaGraphLaunch(owner.get(), stream_)); };
  }

 private:
  cudaStream_t stream_ = nullptr;
};

Backend* create() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? new CudaBackend : nullptr;
}

}  // namespace

Backend* find_cuda_backend() {
  // Never destroyed, as the CUDA runtime may be gone by then.
  static Backend* const backend = create();
  return backend;
}

}  // namespace linfuse::test

#else

linfuse::test::Backend* linfuse::test::find_cuda_backend() { return nullptr; }

#endif
