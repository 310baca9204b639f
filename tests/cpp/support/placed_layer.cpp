#include "support/placed_layer.h"

#include <algorithm>

#include "core/check.h"

#include "ops/describe.h"

namespace linfuse::test {
namespace {

std::optional<TensorView> vector_of(const Matrix& row) {
  if (row.rows == 0) return std::nullopt;
  return TensorView(row[0], DType::kFloat32, Device{}, {row.columns});
}

}  // namespace

PlacedLayer::PlacedLayer(Backend& backend, const Case& c, const LayerData& data)
    : backend_(&backend), case_(c), out_(backend, c.out_type(), c.tokens, c.columns, c.out_layout) {
  args_.x = place(c.norm == Norm::kNone ? data.x : data.norm.x, c.dtype, c.x_layout);
  if (c.norm != Norm::kNone) place_norm(data.norm);
  args_.batch_invariant = c.batch_invariant;
  args_.out = out_.matrix();
  args_.activation = c.activation;
  if (!c.lora_only && c.format == Format::kDense) place_dense(data);
  if (!c.lora_only && c.format != Format::kDense) place_codes(data);
  if (c.has_pool()) place_adapters(data);
  if (c.bias) {
    place(data.bias, *c.bias, c.bias_layout);
    args_.bias = inputs_.back().vector();
  }
  if (c.in_place()) {
    out_.write(data.residual);
    args_.residual = args_.out;
    return;
  }
  out_.restore();
  if (c.residual) args_.residual = place(data.residual, *c.residual, c.residual_layout);
}

GuardedMatrix& PlacedLayer::add_input(DType dtype, std::int64_t rows, std::int64_t columns,
                                      Layout layout) {
  return inputs_.emplace_back(*backend_, dtype, rows, columns, layout, case_.bare_inputs);
}

TensorView PlacedLayer::place(const Matrix& values, DType dtype, Layout layout) {
  GuardedMatrix& input = add_input(dtype, values.rows, values.columns, layout);
  input.write(values);
  return input.matrix();
}

Allocator PlacedLayer::allocator() const {
  return case_.bare_inputs ? allocate : backend_->fenced_allocator();
}

void PlacedLayer::place_norm(const NormInputs& norm) {
  GuardedMatrix& x = inputs_.back();
  place(norm.weight, case_.norm_dtype, case_.norm_layout);
  InputNorm& args = args_.norm.emplace(InputNorm{inputs_.back().vector(), norm.eps});
  if (case_.norm == Norm::kAlone) return;
  args.residual = place(norm.residual, case_.dtype, case_.norm_layout);
  if (case_.norm == Norm::kSumApart) {
    add_input(case_.dtype, case_.tokens, case_.k, case_.out_layout).restore();
  }
  sum_ = case_.norm == Norm::kSumInX ? &x : &inputs_.back();
  if (case_.norm != Norm::kSumInResidual) args.sum = sum_->matrix();
  expected_sum_ = norm.sum;
}

void PlacedLayer::restore() {
  out_.restore();
  if (sum_ != nullptr) sum_->restore();
}

void PlacedLayer::place_dense(const LayerData& data) {
  std::vector<TensorView> parts;
  std::int64_t first_row = 0;
  Layout layout = case_.weight_layout;
  for (const std::int64_t rows : split(case_.n(), case_.parts)) {
    GuardedMatrix& part = add_input(case_.dtype, rows, case_.k, layout);
    part.write(data.weight, first_row);
    parts.push_back(part.matrix());
    first_row += rows;
    layout.gap += case_.weight_layout.gap;  // each part has its own stride
  }
  args_.weight = WeightView::dense(parts, case_.gate);
}

void PlacedLayer::place_codes(const LayerData& data) {
  weight_ = pack_codes(
      case_, data,
      {.device = backend_->device(), .stream = backend_->stream(), .allocator = allocator()});
  args_.weight = weight_->view();
}

void PlacedLayer::place_adapters(const LayerData& data) {
  const int largest = *std::max_element(case_.ranks.begin(), case_.ranks.end());
  const PoolOptions options{.k = case_.k,
                            .widths = case_.slice_widths(),
                            .slots = case_.slots(),
                            .max_rank = std::clamp(largest + case_.spare_rank, 1, kMaxRank),
                            .dtype = case_.dtype,
                            .device = backend_->device(),
                            .stream = backend_->stream(),
                            .allocator = allocator()};
  args_.adapters = pool_.emplace(options).view();
  for (int slot = 0; slot < case_.slots(); ++slot) {
    if (!data.slots[slot].empty()) load(slot, data.slots[slot]);
  }
  placed_ids_ = &add_input(case_.id_dtype, case_.tokens, 1, case_.id_layout);
  args_.adapter_ids = placed_ids_->vector();
  set_ids(data.ids);
}

void PlacedLayer::load(int slot, const AdapterSlices& adapter) {
  std::vector<std::optional<AdapterSlice>> slices(adapter.size());
  for (std::size_t index = 0; index < adapter.size(); ++index) {
    const SliceData& slice = adapter[index];
    if (slice.a.rows == 0) continue;
    slices[index] = {slice.a.view(), slice.b.view(), slice.scale, vector_of(slice.gain),
                     vector_of(slice.bias)};
  }
  pool_.value().load(slot, slices, backend_->stream());
}

void PlacedLayer::set_ids(const std::vector<std::int64_t>& ids) {
  ids_ = ids;
  placed_ids_->write(ids);
}

template <class Visit>
auto PlacedLayer::with_args(std::string_view kernel, const Visit& visit) const {
  if (case_.lora_only) {
    return visit(
        AddLoraArgs{args_.out, args_.x, args_.adapters.value(), args_.adapter_ids.value(), kernel});
  }
  LinearArgs args = args_;
  args.kernel = kernel;
  return visit(args);
}

std::optional<Plan> PlacedLayer::plan(std::string_view kernel) const {
  try {
    return with_args(kernel, [](const auto& args) { return Plan(args); });
  } catch (const InvalidArgument& error) {
    if (std::string_view(error.what()).find("cannot run this call") == std::string::npos) throw;
    return std::nullopt;
  }
}

Explanation PlacedLayer::explain(std::string_view kernel) const {
  return with_args(kernel, [](const auto& args) { return linfuse::explain(args); });
}

Problem PlacedLayer::problem() const {
  return with_args("", [](const auto& args) { return describe(args); });
}

std::string PlacedLayer::faults(const GuardedMatrix::Image& image, const Expected& expected) const {
  if (!out_.guards_intact(image)) return "  it wrote outside out";
  if (sum_ != nullptr) {
    const GuardedMatrix::Image sum = sum_->download();
    if (!sum_->guards_intact(sum)) return "  it wrote outside the norm's sum";
    const std::string wrong = mismatches({expected_sum_, expected_sum_}, sum_->values(sum));
    if (!wrong.empty()) return "  in the norm's sum:\n" + wrong;
  }
  for (std::int64_t token = 0; case_.lora_only && token < case_.tokens; ++token) {
    if (ids_[token] < 0 && !out_.row_untouched(image, token)) {
      return concat("  it changed the bits of row ", token, ", which has no adapter");
    }
  }
  return mismatches(expected, out_.values(image));
}

}  // namespace linfuse::test
