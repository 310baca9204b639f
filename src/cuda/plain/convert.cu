#include "cuda/epilogue.cuh"
#include "cuda/plain/convert.h"
#include "cuda/plain/grid.cuh"
#include "quant/weight_element.h"

namespace linfuse::cuda {
namespace {

struct CopyParams {
  Rows source;
  Rows destination;
  std::int64_t rows;
  std::int64_t columns;
};

__global__ void copy_kernel(const CopyParams params) {
  for_each_element(
      params.rows, params.destination.stride, [&](std::int64_t row, std::int64_t column) {
        params.destination.store(row, column,
                                 column < params.columns ? params.source.load(row, column) : 0.0F);
      });
}

/// A thread writes this many neighbours, to spread the cost of finding their row.
constexpr int kRun = 16;

__global__ void dequantize_kernel(const __grid_constant__ Dequantization job) {
  for_each_element(job.n, ceil_div(job.k, kRun), [&](std::int64_t index, std::int64_t run) {
    const WeightRow row(job.weight, job.dense_dtype, index);
#pragma unroll
    for (int quad = 0; quad < kRun; quad += 4) {
      const std::int64_t k = run * kRun + quad;
      const int count = static_cast<int>(std::min<std::int64_t>(job.k - k, 4));
      Float4 values;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = i < count ? row.unscaled(k + i) * row.scale() : 0.0F;
      Quad(job.out, index, k, count).store(values);
    }
  });
}

}  // namespace

void copy_padded(const Rows& source, const Rows& destination, std::int64_t rows,
                 std::int64_t columns, Stream stream) {
  launch(copy_kernel, plain_shape(rows * columns), CopyParams{source, destination, rows, columns},
         stream);
}

void launch_dequantize(const Dequantization& job, Stream stream) {
  launch(dequantize_kernel, plain_shape(job.n * ceil_div(job.k, kRun)), job, stream);
}

void dequantize(const Dequantization& job, int device, Stream stream) {
  const DeviceScope scope(device);
  launch_dequantize(job, stream);
}

}  // namespace linfuse::cuda
