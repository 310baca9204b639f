#include "ops/weight_builder.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "formats/code_layout.h"

namespace linfuse {
namespace {

/// `codes` has one for every place of the row, padding included.
void encode_row(Format format, std::span<const float> codes, std::byte* row) {
  with_format(format, [&](auto known) {
    for (std::int64_t place = 0; place < std::ssize(codes); ++place) {
      store_code<known()>(row, place, codes[place]);
    }
  });
}

/// `codes` are by place. Most groups fit whatever their codes, which spares a look at those.
bool row_fits_float16(std::span<const float> codes, const PackOptions& options,
                      const GroupTable& scales, const GroupTable& zeros, std::int64_t row) {
  constexpr float kLargestFloat16 = 65504;
  const std::int64_t length = options.group_size > 0 ? options.group_size : std::ssize(codes);
  const auto [lowest, highest] = info_of(options.format).codes();
  for (std::int64_t group = 0; group < scales.groups; ++group) {
    const float scale = std::abs(scales.at(row, group));
    if (scale * (highest - lowest + 1) <= kLargestFloat16) continue;
    const float zero = zeros.values.empty() ? 0 : zeros.at(row, group);
    const std::int64_t end = std::min((group + 1) * length, std::ssize(codes));
    for (std::int64_t place = group * length; place < end; ++place) {
      if (std::abs(codes[place] - zero) * scale > kLargestFloat16) return false;
    }
  }
  return true;
}

}  // namespace

WeightBuilder::WeightBuilder(const TensorView& source, const PackOptions& options)
    : source_(source), options_(options), device_(options.device.value_or(source.device)) {
  weight_.view_ = {.format = options.format,
                   .gate = options.gate,
                   .k = source.sizes[1],
                   .part_count = 1,
                   .group_size = options.group_size,
                   .activations = options.activations};
}

void WeightBuilder::add_dense() {
  if (source_.device == device_ && is_row_major(source_)) {
    weight_.view_.parts[0] = source_;
    return;
  }
  const std::int64_t k = source_.sizes[1];
  weight_.view_.parts[0] = add(source_.dtype, {source_.sizes[0], k}, [&](void* data) {
    const Rows copy{data, k, source_.dtype};
    for_each_row([&](std::int64_t row, std::span<const float> values) {
      for (std::int64_t column = 0; column < k; ++column) copy.store(row, column, values[column]);
    });
  });
}

void WeightBuilder::add_codes(const VisitRow& to_codes, const GroupTable& scales,
                              const GroupTable& zeros, const Places& places) {
  const Format format = options_.format;
  const std::int64_t row_bytes = code_row_bytes(
      format, options_.group_size > 0, places.of_input.empty() ? source_.sizes[1] : places.count);
  const std::int64_t padded = row_bytes * 8 / info_of(format).bits;
  std::vector<float> buffers(omp_get_max_threads() * padded);
  weight_.view_.parts[0] = add(DType::kInt8, {source_.sizes[0], row_bytes}, [&](void* data) {
    for_each_row([&](std::int64_t row, std::span<float> values) {
      to_codes(row, values);
      const std::span placed(buffers.data() + omp_get_thread_num() * padded, padded);
      if (places.of_input.empty()) std::ranges::copy(values, placed.begin());
      for (std::size_t k = 0; k < places.of_input.size(); ++k)
        placed[places.of_input[k]] = values[k];
      if (!row_fits_float16(placed, options_, scales, zeros, row)) fits_float16_ = false;
      std::byte* packed = static_cast<std::byte*>(data) + row * row_bytes;
      std::fill_n(packed, row_bytes, std::byte{0});
      encode_row(format, placed, packed);
    });
  });
}

void WeightBuilder::add_scales(const GroupTable& scales, DType dtype) {
  const float limit = info_of(options_.format).bfloat16_scale_limit;
  const auto is_large = [&](float scale) { return std::abs(scale) >= limit; };
  const bool widens = dtype == DType::kBFloat16 && std::ranges::any_of(scales.values, is_large);
  weight_.view_.scales = add(scales, widens ? DType::kFloat32 : dtype);
}

void WeightBuilder::add_zeros(const GroupTable& zeros) {
  weight_.view_.zeros = add(zeros, DType::kBFloat16);  // a byte lacks 128
}

void WeightBuilder::add_places(const Places& places) {
  if (places.of_input.empty()) return;
  weight_.view_.places = add(DType::kInt32, {std::ssize(places.of_input)}, [&](void* data) {
    std::ranges::copy(places.of_input, static_cast<std::int32_t*>(data));
  });
}

Weight WeightBuilder::finish() {
  weight_.view_.seal = {weight_.view_, {.fits_float16 = fits_float16_, .settled = true}};
  return std::move(weight_);
}

TensorView WeightBuilder::add(DType dtype, std::initializer_list<std::int64_t> sizes,
                              const std::function<void(void*)>& fill) {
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

TensorView WeightBuilder::add(const GroupTable& table, DType group_dtype) {
  const bool grouped = options_.group_size > 0;
  const DType dtype = grouped ? group_dtype : DType::kFloat32;
  const std::int64_t rows = source_.sizes[0];
  const std::int64_t columns = grouped ? table_columns(table.groups) : 1;
  const auto fill = [&](void* data) {
    const Rows padded{data, columns, dtype};
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t group = 0; group < columns; ++group) {
        padded.store(row, group,
                     group < table.groups ? table.values[row * table.groups + group] : 0);
      }
    }
  };
  return grouped ? add(dtype, {rows, columns}, fill) : add(dtype, {rows}, fill);
}

void WeightBuilder::for_each_row(const VisitRow& visit) const {
  const HostTensor matrix(source_, options_.stream);
  const std::int64_t k = source_.sizes[1];
  std::vector<float> buffers(omp_get_max_threads() * k);
#pragma omp parallel for schedule(static)
  for (std::int64_t row = 0; row < source_.sizes[0]; ++row) {
    const std::span values(buffers.data() + omp_get_thread_num() * k, k);
    matrix.read_row(row, values.data());
    visit(row, values);
  }
}

}  // namespace linfuse
