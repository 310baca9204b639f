#include "quant/dequantize.h"

#include "core/describe.h"
#include "core/describe_weight.h"
#include "core/device.h"
#include "quant/weight_element.h"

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
  const Dequantization job{.weight = data,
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
    cuda::dequantize(job, out.device.index, stream);
  } else {
    dequantize_on_host(job);
  }
}

void unpack_codes(const WeightView& weight, const TensorView& out, Stream stream) {
  constexpr Check check{"unpack_codes"};
  describe(check, weight);
  if (weight.format == Format::kDense) check.fail("weight is dense, expected a quantised one");
  check.shape("out", out, {weight.rows(), weight.k});
  check.dtype("out", out.dtype, code_dtype(weight.format));
  check.device("out", out.device, Device{});
  check.row_major("out", out);
  const HostTensor packed(weight.parts[0], stream);
  const std::optional<HostTensor> places =
      weight.places ? std::optional(HostTensor(*weight.places, stream)) : std::nullopt;
  const WeightData order{.places = places ? static_cast<const std::int32_t*>(places->view().data)
                                          : nullptr};
  const Rows source = rows_of(packed.view());
  const Rows destination = rows_of(out);
#pragma omp parallel for schedule(static)
  for (std::int64_t row = 0; row < out.sizes[0]; ++row) {
    const std::byte* from = source.row(row);
    std::byte* to = destination.row(row);
    for (std::int64_t k = 0; k < weight.k; ++k) {
      const std::int64_t place = order.place_of(k);
      to[k] = weight.format == Format::kFp8
                  ? from[byte_position(place)]
                  : static_cast<std::byte>(static_cast<int>(load_code(from, weight.format, place)));
    }
  }
}

}  // namespace linfuse
