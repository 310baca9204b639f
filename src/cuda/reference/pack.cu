// Packs and unpacks a weight, an element of the job to a thread.
#include "cuda/common/grid.cuh"
#include "formats/packing.h"

namespace linfuse {
namespace {

template <Format kFormat>
__global__ void pack_kernel(const __grid_constant__ Packing job) {
  cuda::for_each_element(job.rows, job.columns, [&](std::int64_t row, std::int64_t column) {
    job.run<kFormat>(row, column);
  });
}

__global__ void unpack_kernel(const __grid_constant__ Unpacking job) {
  cuda::for_each_element(job.rows, job.k,
                         [&](std::int64_t row, std::int64_t input) { job.run(row, input); });
}

}  // namespace

void cuda::run(const Packing& job, Stream stream) {
  const cuda::DeviceScope scope(job.device.index);
  with_format(job.format, [&](auto known) {
    cuda::launch(pack_kernel<known()>, cuda::plain_shape(job.rows * job.columns), job, stream);
  });
}

void cuda::run(const Unpacking& job, Stream stream) {
  const cuda::DeviceScope scope(job.device.index);
  cuda::launch(unpack_kernel, cuda::plain_shape(job.rows * job.k), job, stream);
}

}  // namespace linfuse
