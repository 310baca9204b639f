#include "core/backend.h"
#include "core/device.h"
#include "formats/dequantization.h"
#include "formats/packing.h"
#include "formats/weight_element.h"
#include "ops/describe.h"
#include "ops/describe_weight.h"

namespace linfuse {
namespace {

void dequantize_on_host(const Dequantization& job) {
#pragma omp parallel for schedule(static)
  for (std::int64_t index = 0; index < job.n; ++index) {
    const WeightRow row(job.weight, job.dense_dtype, index);
    for (std::int64_t k = 0; k < job.k; ++k) job.out.store(index, k, row.unscaled(k) * row.scale());
  }
}

}  // namespace

void dequantize(const WeightView& weight, const TensorView& out, Stream stream) {
  constexpr Check check{"dequantize"};
  const WeightData data = describe(check, weight);
  check.shape("out", out, {weight.rows(), weight.k});
  check.device("out", out.device, weight.parts[0].device);
  const Dequantization job{.device = out.device,
                           .weight = data,
                           .dense_dtype = weight.parts[0].dtype,
                           .n = weight.rows(),
                           .k = weight.k,
                           .out = describe_output(check, "out", out)};
  for_each_footprint(data, job.k, job.dense_dtype, [&](const Footprint& array) {
    if (overlap({job.out, job.n, job.k}, array)) {
      check.fail("out overlaps weight, expected its own memory");
    }
  });
  if (out.elements() == 0) return;
  if (out.device.type == DeviceType::kCuda) {
    cuda::run(job, stream);
  } else {
    dequantize_on_host(job);
  }
}

void unpack_codes(const WeightView& weight, const TensorView& out, Stream stream) {
  constexpr Check check{"unpack_codes"};
  const WeightData data = describe(check, weight);
  if (weight.format == Format::kDense) check.fail("weight is dense, expected a quantised one");
  check.shape("out", out, {weight.rows(), weight.k});
  check.dtype("out", out.dtype, info_of(weight.format).code_dtype());
  if (out.device.type != DeviceType::kCpu) check.device("out", out.device, weight.parts[0].device);
  check.row_major("out", out);
  Unpacking job{.device = out.device,
                .format = weight.format,
                .rows = out.sizes[0],
                .k = weight.k,
                .packed = rows_of(weight.parts[0]),
                .places = data.places,
                .out = rows_of(out)};
  if (out.device.type == DeviceType::kCuda) return cuda::run(job, stream);
  const HostTensor packed(weight.parts[0], stream);
  const std::optional<HostTensor> places =
      weight.places ? std::optional(HostTensor(*weight.places, stream)) : std::nullopt;
  job.packed = rows_of(packed.view());
  if (places) job.places = static_cast<const std::int32_t*>(places->view().data);
#pragma omp parallel for schedule(static) firstprivate(job)
  for (std::int64_t row = 0; row < job.rows; ++row) {
    for (std::int64_t input = 0; input < job.k; ++input) job.run(row, input);
  }
}

}  // namespace linfuse
