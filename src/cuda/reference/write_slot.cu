// Fills a reserved slot: one launch for its entries, and one with a row of blocks for each factor
// and expert.
// Neither is a PDL launch, so both wait for every call that still reads the slot.
#include "adapters/slot_write.h"
#include "cuda/common/grid.cuh"

namespace linfuse {
namespace {

// The next call reads the table before its PDL wait, so a thread ends only once its writes show.

__global__ void write_entries_kernel(const __grid_constant__ SlotWrite job) {
  job.write_entry(threadIdx.x, blockIdx.x);
  __threadfence();
}

__global__ void write_factors_kernel(const __grid_constant__ SlotWrite job) {
  const int factor = static_cast<int>(blockIdx.y);
  const FactorCopy& copy = job.factors[factor];
  const int expert = static_cast<int>(blockIdx.z);
  if (expert >= copy.count) return;
  // Neighbours read neighbouring values of a row-major source, which may lie across PCIe.
  const std::int64_t planes = ceil_div(copy.rank, copy.layout.plane_ranks);
  const std::int64_t turns = copy.layout.plane_ranks > 1 ? planes : 1;
  const std::int64_t length = copy.groups() / turns;
  cuda::for_each_element(length, turns, [&](std::int64_t place, std::int64_t turn) {
    job.write_group(factor, expert, turn * length + place);
  });
  __threadfence();
}

}  // namespace

void cuda::run(const SlotWrite& job, Stream stream) {
  const cuda::DeviceScope scope(job.device.index);
  cuda::launch(write_entries_kernel, {dim3(job.experts), job.slices}, job, stream);
  std::int64_t groups = 0;
  for (const FactorCopy& factor : job.factors) groups = std::max(groups, factor.groups());
  if (groups == 0) return;
  cuda::LaunchShape shape = cuda::plain_shape(groups);
  shape.grid.y = 2 * job.slices;
  shape.grid.z = job.experts;
  cuda::launch(write_factors_kernel, shape, job, stream);
}

}  // namespace linfuse
