// An embedding's adapters, an output to a thread.
#include "adapters/embedding.h"
#include "cuda/common/grid.cuh"

namespace linfuse {
namespace {

__global__ void embedding_kernel(const __grid_constant__ EmbeddingLora job) {
  cuda::for_each_element(job.problem.tokens, job.problem.n,
                         [&](std::int64_t token, std::int64_t column) { job.add(token, column); });
}

}  // namespace

void cuda::run(const EmbeddingLora& job, Stream stream) {
  const cuda::DeviceScope scope(job.problem.device.index);
  cuda::launch(embedding_kernel, cuda::plain_shape(job.problem.tokens * job.problem.n), job,
               stream);
}

}  // namespace linfuse
