#include "ops/weight_builder.h"

#include <algorithm>
#include <iterator>

#include "core/backend.h"
#include "core/check.h"
#include "core/footprint.h"
#include "strided/map.h"

namespace linfuse {
namespace {

void run_on_host(const Packing& shared) {
  with_format(shared.format, [&](auto known) {
#pragma omp parallel for schedule(static)
    for (std::int64_t row = 0; row < shared.rows; ++row) {
      const Packing job = shared;  // a local, which the stores cannot alias
      for (std::int64_t column = 0; column < job.columns; ++column) job.run<known()>(row, column);
    }
  });
}

}  // namespace

WeightBuilder::WeightBuilder(const TensorView& source, std::int64_t rows, std::int64_t k,
                             const PackOptions& options)
    : source_(source),
      options_(options),
      expert_rows_(rows),
      rows_(batch_count(source) * rows),
      device_(options.device.value_or(source.device)),
      worker_(source.device == device_ ? device_ : Device{}) {
  weight_.view_ = {.format = options.format,
                   .gate = options.gate,
                   .k = k,
                   .part_count = 1,
                   .group_size = options.group_size,
                   .activations = options.activations};
}

void WeightBuilder::add_dense() {
  if (source_.device == device_ && is_row_major(source_)) {
    weight_.view_.parts[0] = source_;
    return;
  }
  weight_.view_.parts[0] =
      add(source_.dtype, {expert_rows_, weight_.view_.k}, [&](const TensorView& out) {
        elementwise::copy(within_reach(source_), out, options_.stream);
      });
}

void WeightBuilder::fit_grids() {
  const bool grouped = options_.group_size > 0;
  const std::int64_t groups = grouped ? ceil_div(weight_.view_.k, options_.group_size) : 1;
  const FormatInfo info = info_of(options_.format);
  start_job(groups, grouped && !info.has_byte_scales() ? source_.dtype : DType::kFloat32);
  const auto new_table = [&] {
    void* memory = take_scratch(std::max<std::int64_t>(rows_ * groups, 1) * sizeof(float));
    return Matrix({memory, DType::kFloat32, worker_, {rows_, groups}}, 0);
  };
  job_.rounds = true;
  job_.scales = new_table();
  if (options_.zero_point) job_.zeros = new_table();
  has_zeros_ = options_.zero_point;
  run(job_, Packing::Step::kFitGrids, groups);
  if (info.has_global_scales()) fit_global_scales();
}

void WeightBuilder::fit_global_scales() {
  run(job_, Packing::Step::kMeasureGrids, 1);
  std::vector<float> pairs;
  for (std::int64_t first = 0; first < rows_; first += expert_rows_) {
    const std::span rows = std::span(findings_).subspan(first, expert_rows_);
    const float largest = std::ranges::max(rows, {}, &RowFindings::largest_scale).largest_scale;
    for (std::size_t row = 0; row < rows.size(); ++row) {
      pairs.insert(pairs.end(), {1.0F, global_divisor_for(largest)});
    }
  }
  use_global_scales(std::move(pairs));
  run(job_, Packing::Step::kRoundGrids, job_.groups);
}

void WeightBuilder::use_global_scales(std::vector<float> pairs) {
  global_scales_ = std::move(pairs);
  if (global_scales_.empty()) return;
  job_.global_scales =
      Matrix(within_reach({global_scales_.data(), DType::kFloat32, Device{}, {rows_, 2}}), 0);
}

void WeightBuilder::take_grids(const TensorView& scales, const std::optional<TensorView>& zeros,
                               std::vector<float> global_scales) {
  start_job(scales.sizes[1], scales.dtype);
  use_global_scales(std::move(global_scales));
  job_.scales = Matrix(within_reach(scales), 0);
  if (zeros) job_.zeros = Matrix(within_reach(*zeros), 0);
  has_zeros_ = zeros.has_value();
  run(job_, Packing::Step::kCheckGrids, job_.groups);
}

void WeightBuilder::add_codes(const Places& places) {
  WeightView& view = weight_.view_;
  const bool in_order = places.of_input.empty();
  const std::int64_t row_bytes =
      code_row_bytes(view.format, view.group_size > 0, in_order ? view.k : places.count);
  std::vector<std::int32_t> input_at_place(batch_count(source_) * places.count, -1);
  if (!in_order) {
    for (std::int64_t input = 0; input < std::ssize(places.of_input); ++input) {
      input_at_place[input / view.k * places.count + places.of_input[input]] =
          static_cast<std::int32_t>(input % view.k);
    }
    const TensorView order{
        input_at_place.data(), DType::kInt32, Device{}, {std::ssize(input_at_place)}};
    job_.input_at_place = static_cast<const std::int32_t*>(within_reach(order).data);
    job_.place_count = places.count;
  }
  view.parts[0] = add(DType::kInt8, {expert_rows_, row_bytes}, [&](const TensorView& out) {
    job_.out = rows_of(out);
    run(job_, Packing::Step::kWriteCodes, row_bytes / kRunBytes);
  });
  const bool widens =
      job_.scale_dtype == DType::kBFloat16 && first_row_with(&RowFindings::large_scale);
  const FormatInfo info = info_of(view.format);
  view.scales = add_table(Packing::Step::kCopyScales, info.has_byte_scales() ? DType::kInt8
                                                      : widens               ? DType::kFloat32
                                                                             : job_.scale_dtype);
  // A byte lacks 128.
  if (has_zeros_) view.zeros = add_table(Packing::Step::kCopyZeros, DType::kBFloat16);
  if (!in_order) view.places = add_from_host(places.of_input.data(), DType::kInt32, {view.k});
  if (info.has_global_scales()) {
    view.global_scales = add_from_host(global_scales_.data(), DType::kFloat32, {expert_rows_, 2});
  }
}

std::optional<std::int64_t> WeightBuilder::first_row_with(bool RowFindings::*finding) const {
  const auto found = std::ranges::find(findings_, true, finding);
  return found != findings_.end() ? std::optional(found - findings_.begin()) : std::nullopt;
}

std::string WeightBuilder::row_name(std::int64_t row) const {
  if (source_.axes == 2) return concat("row ", row);
  return concat("row ", row % expert_rows_, " of expert ", row / expert_rows_);
}

Weight WeightBuilder::finish() {
  const bool fits = !first_row_with(&RowFindings::exceeds_float16);
  const bool in_blocks = options_.activations && options_.group_size > 0 && !job_.rounds &&
                         source_.axes == 2 && !first_row_with(&RowFindings::own_scale);
  weight_.view_.seal = {weight_.view_,
                        {.fits_float16 = fits, .has_block_scales = in_blocks, .settled = true}};
  return std::move(weight_);
}

void WeightBuilder::start_job(std::int64_t groups, DType scale_dtype) {
  const std::int64_t k = weight_.view_.k;
  findings_.resize(rows_);
  const std::int64_t bytes = rows_ * static_cast<std::int64_t>(sizeof(RowFindings));
  job_ = {.device = worker_,
          .rows = rows_,
          .format = options_.format,
          .k = k,
          .group_size = options_.group_size > 0 ? options_.group_size : k + kBlockInputs,
          .groups = groups,
          .scale_dtype = scale_dtype,
          .words = options_.words,
          .source = Matrix(within_reach(source_), 0),
          .expert_rows = expert_rows_,
          .expert_stride = source_.strides[0],
          .findings = static_cast<RowFindings*>(
              within_reach({findings_.data(), DType::kInt8, Device{}, {bytes}}).data)};
}

void WeightBuilder::run(Packing job, Packing::Step step, std::int64_t columns) {
  job.step = step;
  job.columns = columns;
  if (worker_.type == DeviceType::kCpu || rows_ == 0) return run_on_host(job);
  cuda::run(job, options_.stream);
  cuda::start_copy(findings_.data(), job.findings, rows_ * sizeof(RowFindings), worker_.index,
                   options_.stream);
  synchronize(worker_, options_.stream);
}

TensorView WeightBuilder::add(DType dtype, std::initializer_list<std::int64_t> sizes,
                              const std::function<void(const TensorView&)>& fill) {
  std::vector shape(sizes);
  if (source_.axes == 3) shape.insert(shape.begin(), source_.sizes[0]);
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t size : shape) bytes *= size;
  const Buffer buffer = options_.allocator(bytes, device_);
  const Buffer written = worker_ == device_ ? buffer : allocate(bytes, worker_);
  fill({written.get(), dtype, worker_, shape});
  if (worker_ != device_)
    start_upload(buffer.get(), device_, written.get(), bytes, options_.stream);
  synchronize(device_, options_.stream);
  weight_.buffers_.at(buffer_count_++) = buffer;
  weight_.bytes_ += bytes;
  return {buffer.get(), dtype, device_, shape};
}

TensorView WeightBuilder::add_table(Packing::Step copy, DType group_dtype) {
  const bool grouped = options_.group_size > 0;
  const std::int64_t columns = grouped ? table_columns(options_.format, job_.groups) : 1;
  const auto fill = [&](const TensorView& out) {
    job_.out = {out.data, columns, out.dtype};
    run(job_, copy, columns);
  };
  return grouped ? add(group_dtype, {expert_rows_, columns}, fill)
                 : add(DType::kFloat32, {expert_rows_}, fill);
}

TensorView WeightBuilder::add_from_host(const void* values, DType dtype,
                                        std::initializer_list<std::int64_t> sizes) {
  return add(dtype, sizes, [&](const TensorView& out) {
    upload(out.data, worker_, values, out.elements() * size_of(dtype), options_.stream);
  });
}

void* WeightBuilder::take_scratch(std::size_t bytes) {
  const bool on_host = worker_.type == DeviceType::kCpu;
  scratch_.push_back(on_host ? allocate(bytes, worker_) : options_.allocator(bytes, worker_));
  return scratch_.back().get();
}

TensorView WeightBuilder::within_reach(TensorView tensor) {
  const std::size_t bytes = Footprint::span_of(tensor).width;
  if (tensor.device != worker_ && bytes > 0) {
    const Device gpu = worker_.type == DeviceType::kCuda ? worker_ : tensor.device;
    void* copy = take_scratch(bytes);
    cuda::start_copy(copy, tensor.data, bytes, gpu.index, options_.stream);
    synchronize(gpu, options_.stream);
    tensor.data = copy;
  }
  tensor.device = worker_;
  return tensor;
}

}  // namespace linfuse
