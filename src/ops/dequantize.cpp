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

/// Whether `weight` has experts, each of which `write` has then got with its part of `out`.
bool write_experts(const Check& check, const WeightView& weight, const TensorView& out,
                   Stream stream, void (*write)(const WeightView&, const TensorView&, Stream)) {
  const std::optional<std::int64_t> experts = weight.experts();
  if (!experts) return false;
  const WeightData data = describe_experts(check, "weight", weight);
  check.shape("out", out, {*experts, weight.rows(), weight.k});
  for_each_footprint(data, weight.k, weight.parts[0].dtype, [&](const Footprint& array) {
    if (overlap(Footprint::span_of(out), array)) {
      check.fail("out overlaps weight, expected its own memory");
    }
  });
  for (std::int64_t index = 0; index < *experts; ++index) {
    write(weight.expert(index), matrix_of(out, index), stream);
  }
  return true;
}

}  // namespace

void dequantize(const WeightView& weight, const TensorView& out, Stream stream) {
  constexpr Check check{"dequantize"};
  if (write_experts(check, weight, out, stream, dequantize)) return;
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
  if (write_experts(check, weight, out, stream, unpack_codes)) return;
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
