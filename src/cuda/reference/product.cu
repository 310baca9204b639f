// The plain product, an element to a thread.
#include "cuda/common/grid.cuh"
#include "strided/plain_product.h"

namespace linfuse {
namespace {

struct Params {
  PlainProduct product;
  std::int64_t lines;
};

__global__ void product_kernel(const __grid_constant__ Params params) {
  cuda::for_each_element(
      params.lines, column_count(params.product.out),
      [&](std::int64_t line, std::int64_t column) { params.product.compute(line, column); });
}

}  // namespace

void cuda::run(const PlainProduct& product, Stream stream) {
  const cuda::DeviceScope scope(product.out.device.index);
  const Params params{product, batch_count(product.out) * row_count(product.out)};
  cuda::launch(product_kernel, cuda::plain_shape(product.out.elements()), params, stream);
}

}  // namespace linfuse
