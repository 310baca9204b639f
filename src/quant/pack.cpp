// Making a Weight. Packing runs on the host for every device, so all of them get the same codes.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <vector>

#include "core/describe.h"
#include "core/device.h"
#include "core/int8_layout.h"
#include "linfuse/weight.h"
#include "quant/quantize.h"

namespace linfuse {

/// Gives a Weight its arrays. The bindings count on their order: codes, scales, zeros.
class WeightBuilder {
 public:
  WeightBuilder(const TensorView& source, const PackOptions& options)
      : options_(options), device_(options.device.value_or(source.device)) {
    weight_.view_.format = options.format;
    weight_.view_.gate = options.gate;
    weight_.view_.k = source.sizes[1];
    weight_.view_.part_count = 1;
  }

  /// Allocates an array on the weight's device, and has `fill` write it on the host.
  template <class Fill>
  TensorView add(DType dtype, std::initializer_list<std::int64_t> sizes, const Fill& fill) {
    std::size_t bytes = size_of(dtype);
    for (const std::int64_t size : sizes) bytes *= size;
    const Buffer buffer = options_.allocator(bytes, device_);
    if (device_.type == DeviceType::kCpu) {
      fill(buffer.get());
    } else {
      const Buffer staging = allocate(bytes, Device{});
      fill(staging.get());
      upload(buffer.get(), device_, staging.get(), bytes, options_.stream);
    }
    weight_.buffers_.at(buffer_count_++) = buffer;
    weight_.bytes_ += bytes;
    return {buffer.get(), dtype, device_, sizes};
  }

  TensorView add(const std::vector<float>& values) {
    return add(DType::kFloat32, {std::ssize(values)},
               [&](void* data) { std::ranges::copy(values, static_cast<float*>(data)); });
  }

  [[nodiscard]] Device device() const { return device_; }
  WeightView& view() { return weight_.view_; }
  Weight finish() { return std::move(weight_); }

 private:
  const PackOptions& options_;
  Device device_;
  Weight weight_;
  std::size_t buffer_count_ = 0;
};

namespace {

constexpr Check kCheckPack{"pack"};
constexpr Check kCheckPackQuantized{"pack_quantized"};

/// Calls `visit(row, values)` for each row of `matrix` on all threads. `visit` must not throw.
template <class Visit>
void for_each_row(const HostTensor& matrix, const Visit& visit) {
  const std::int64_t rows = matrix.view().sizes[0];
  const std::int64_t k = matrix.view().sizes[1];
  std::vector<float> buffers(omp_get_max_threads() * k);
#pragma omp parallel for schedule(static)
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::span values(buffers.data() + omp_get_thread_num() * k, k);
    matrix.read_row(row, values.data());
    visit(row, values);
  }
}

/// `grid_of(row, values)` gives the grid on which each row of `source` is encoded.
template <class GridOf>
void add_int8_codes(WeightBuilder& builder, const HostTensor& source, const GridOf& grid_of) {
  const std::int64_t row_bytes = int8_row_bytes(source.view().sizes[1]);
  builder.view().parts[0] =
      builder.add(DType::kInt8, {source.view().sizes[0], row_bytes}, [&](void* codes) {
        for_each_row(source, [&](std::int64_t row, std::span<float> values) {
          const RowScale grid = grid_of(row, values);
          encode_int8(values, grid, static_cast<std::byte*>(codes) + row * row_bytes);
        });
      });
}

void add_dense(WeightBuilder& builder, const TensorView& weight, Stream stream) {
  if (weight.device == builder.device() && is_row_major(weight)) {
    builder.view().parts[0] = weight;
    return;
  }
  const std::int64_t k = weight.sizes[1];
  const HostTensor source(weight, stream);
  builder.view().parts[0] = builder.add(weight.dtype, {weight.sizes[0], k}, [&](void* data) {
    const Rows copy{data, k, weight.dtype};
    for_each_row(source, [&](std::int64_t row, std::span<const float> values) {
      for (std::int64_t column = 0; column < k; ++column) copy.store(row, column, values[column]);
    });
  });
}

void add_quantized(WeightBuilder& builder, const TensorView& weight, const PackOptions& options) {
  std::vector<float> scales(weight.sizes[0]);
  std::vector<float> zeros(weight.sizes[0]);
  const HostTensor source(weight, options.stream);
  add_int8_codes(builder, source, [&](std::int64_t row, std::span<float> values) {
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      scales[row] = NAN;  // reported below, outside the parallel loop
      std::ranges::fill(values, 0.0F);
      return RowScale{};
    }
    const RowScale grid = fit_int8(values, options.zero_point);
    scales[row] = grid.scale;
    zeros[row] = grid.zero;
    return grid;
  });
  const auto bad = std::ranges::find_if(scales, [](float scale) { return std::isnan(scale); });
  if (bad != scales.end()) {
    kCheckPack.fail("weight has a NaN or an infinity in row ", bad - scales.begin(),
                    ", expected finite values to quantise");
  }
  builder.view().scales = builder.add(scales);
  if (options.zero_point) builder.view().zeros = builder.add(zeros);
}

/// Reads one value per row, and refuses any that is not `valid`.
template <class Valid>
std::vector<float> read_per_row(std::string_view name, const TensorView& tensor, std::int64_t rows,
                                Stream stream, const Valid& valid, std::string_view expected) {
  kCheckPackQuantized.shape(name, tensor, {rows, 1});
  const HostTensor source(tensor, stream);
  std::vector<float> values(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    values[row] = source.at(row, 0);
    if (!valid(values[row])) {
      kCheckPackQuantized.fail(name, " is ", values[row], " in row ", row, ", expected ", expected);
    }
  }
  return values;
}

}  // namespace

Weight pack(const TensorView& weight, const PackOptions& options) {
  kCheckPack.axes("weight", weight, 2);
  kCheckPack.floating("weight", weight.dtype);
  kCheckPack.range("format", static_cast<int>(options.format), 0, static_cast<int>(Format::kInt8));
  check_gate(kCheckPack, options.gate, weight.sizes[0]);
  WeightBuilder builder(weight, options);
  if (options.format == Format::kDense) {
    if (options.zero_point) kCheckPack.fail("zero_point is set, expected none for a dense weight");
    add_dense(builder, weight, options.stream);
  } else {
    add_quantized(builder, weight, options);
  }
  return builder.finish();
}

Weight pack_quantized(const TensorView& codes, const TensorView& scales,
                      const std::optional<TensorView>& zeros, const PackOptions& options) {
  const Check& check = kCheckPackQuantized;
  if (options.format != Format::kInt8) check.fail("format is not quantised, expected int8");
  check.axes("codes", codes, 2);
  check.dtype("codes", codes.dtype, DType::kInt8);
  check.floating("scales", scales.dtype);
  const std::int64_t rows = codes.sizes[0];
  check_gate(check, options.gate, rows);
  const auto is_finite = [](float scale) { return std::isfinite(scale); };

  const std::vector<float> row_scales =
      read_per_row("scales", scales, rows, options.stream, is_finite, "a finite value");
  const std::vector<float> row_zeros =
      zeros ? read_per_row("zeros", *zeros, rows, options.stream, is_zero_point,
                           "a whole number from -128 to 128")
            : std::vector<float>();
  WeightBuilder builder(codes, options);
  add_int8_codes(builder, HostTensor(codes, options.stream),
                 [](std::int64_t /*row*/, std::span<float> /*codes*/) { return RowScale{}; });
  builder.view().scales = builder.add(row_scales);
  if (zeros) builder.view().zeros = builder.add(row_zeros);
  return builder.finish();
}

}  // namespace linfuse
