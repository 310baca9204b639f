#include "core/backend.h"

#include "cuda/common/runtime.h"

namespace linfuse::cuda {
namespace {

cudaGraph_t record(cudaStream_t stream, const Launch& launch) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "beginning a capture");
  cudaGraph_t graph = nullptr;
  try {
    launch(stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  return graph;
}

// A garbage collector may get to these two in the middle of someone's capture.
void wait_and_destroy(cudaEvent_t event) {
  const RelaxedCapture relaxed;
  cudaEventSynchronize(event);
  cudaEventDestroy(event);
}

void destroy(cudaGraphExec_t instance) {
  const RelaxedCapture relaxed;
  cudaGraphExecDestroy(instance);
}

}  // namespace

bool is_capturing(int device, Stream stream) {
  const DeviceScope scope(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying a stream");
  return status != cudaStreamCaptureStatusNone;
}

Launch capture(int device, const Launch& launch) {
  const DeviceScope scope(device);
  // The caller's may be the default stream, which cannot be captured.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::shared_ptr<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  const std::shared_ptr<CUgraph_st> graph(record(stream, launch), cudaGraphDestroy);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph.get(), 0), "instantiating a graph");
  return [owner = std::shared_ptr<CUgraphExec_st>(instance, destroy)](Stream on) {
    check(cudaGraphLaunch(owner.get(), static_cast<cudaStream_t>(on)), "replaying a graph");
  };
}

StreamOrder::StreamOrder(int device) : device_(device) {
  const DeviceScope scope(device);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  event_ = std::shared_ptr<CUevent_st>(event, wait_and_destroy);
}

void StreamOrder::take(Stream stream, const Launch& launch) const {
  const DeviceScope scope(device_);
  auto* const queue = static_cast<cudaStream_t>(stream);
  auto* const event = static_cast<cudaEvent_t>(event_.get());
  check(cudaStreamWaitEvent(queue, event, 0), "waiting for an event");
  try {
    launch(stream);
  } catch (...) {
    cudaEventRecord(event, queue);
    throw;
  }
  check(cudaEventRecord(event, queue), "recording an event");
}

}  // namespace linfuse::cuda
