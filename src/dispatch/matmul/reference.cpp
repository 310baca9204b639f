// The kernel that takes any matmul: plain sums into scratch, then the epilogue.
#include "core/backend.h"
#include "dispatch/matmul/kernels.h"
#include "strided/plain_product.h"
#include "strided/staging.h"

namespace linfuse {
namespace {

Offer offer(const MatmulProblem& problem, const DeviceInfo& /*device*/) {
  ScratchCarver carver;
  const staging::Block sums(carver, problem.out, problem.sum_dtype());
  return {.scratch_bytes = carver.bytes()};
}

void run_on_cpu(const PlainProduct& product) {
  const std::int64_t columns = column_count(product.out);
  const std::int64_t elements = product.out.elements();
#pragma omp parallel for schedule(static)
  for (std::int64_t index = 0; index < elements; ++index) {
    product.compute(index / columns, index % columns);
  }
}

void run_plainly(const MatmulProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
                 void* scratch, Stream stream) {
  ScratchCarver carver(scratch);
  const staging::Block sums(carver, problem.out, problem.sum_dtype());
  const PlainProduct product{problem.a, problem.b, sums.view()};
  if (device.type == DeviceType::kCpu) {
    run_on_cpu(product);
  } else {
    cuda::run(product, stream);
  }
  staging::finish(problem, sums.view(), stream);
}

}  // namespace

const MatmulKernel cpu::kMatmulReference{"cpu_reference", DeviceType::kCpu, offer, run_plainly};
const MatmulKernel cuda::kMatmulReference{"cuda_reference", DeviceType::kCuda, offer, run_plainly};

}  // namespace linfuse
