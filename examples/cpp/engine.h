// What an engine brings of its own: a device, a stream, copies and graph capture.
#pragma once

#include <linfuse/linfuse.h>

#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

using Step = std::function<void()>;

struct Engine {
  linfuse::Device device;
  linfuse::Stream stream = nullptr;
  /// Returns when the bytes have arrived.
  std::function<void(void*, const void*, std::size_t)> copy = std::memcpy;
  /// Returns the replay of a step.
  std::function<Step(const Step&)> capture = [](const Step& step) { return step; };
};

#ifdef WITH_CUDA

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline Step capture_graph(cudaStream_t stream, const Step& step) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  step();
  check(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph, 0));
  check(cudaGraphDestroy(graph));
  return [stream, owner = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
    check(cudaGraphLaunch(owner.get(), stream));
  };
}

inline Engine find_engine() {
  int gpus = 0;
  const bool has_kernels = linfuse::kernel_names().front().starts_with("cuda_");
  if (!has_kernels || cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return {};
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return {.device = {linfuse::DeviceType::kCuda, 0},
          .stream = stream,
          .copy =
              [stream](void* to, const void* from, std::size_t bytes) {
                check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
                check(cudaStreamSynchronize(stream));
              },
          .capture = [stream](const Step& step) { return capture_graph(stream, step); }};
}

#else

inline Engine find_engine() { return {}; }

#endif
