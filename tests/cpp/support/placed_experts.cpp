#include "support/placed_experts.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "support/random.h"

namespace linfuse::test {
namespace {

void append(Matrix& to, const Matrix& rows) {
  to.rows += rows.rows;
  to.columns = rows.columns;
  to.values.insert(to.values.end(), rows.values.begin(), rows.values.end());
}

Matrix rows_at(const Matrix& from, const std::vector<std::int64_t>& rows) {
  Matrix chosen(std::ssize(rows), from.columns);
  for (std::int64_t row = 0; row < chosen.rows; ++row) {
    std::copy_n(from[rows[row]], from.columns, chosen[row]);
  }
  return chosen;
}

template <class Pick>
Matrix stacked(std::span<const LayerData> experts, const Pick& pick) {
  Matrix all;
  for (const LayerData& expert : experts) append(all, std::invoke(pick, expert));
  return all;
}

/// A column of values as rows of `columns`.
TensorView in_rows(const GuardedMatrix& column, std::int64_t rows, std::int64_t columns) {
  const TensorView flat = column.matrix();
  return {flat.data, flat.dtype, flat.device, {rows, columns}};
}

std::int64_t draw_expert(Routes routes, const MoeCase& c, Random& random) {
  const std::int64_t any = random.between(0, c.experts - 1);
  const std::int64_t far = c.up.id_dtype == DType::kInt64 ? std::int64_t{1} << 32 : INT32_MAX;
  switch (routes) {
    case Routes::kUniform: break;
    case Routes::kCrowded: return random.one_in(8) ? any : c.experts - 1;
    case Routes::kSomeNegative: return random.one_in(2) ? random.pick({-1L, -far}) : any;
    case Routes::kAllNegative: return -1;
    case Routes::kSomeBad:
      return random.one_in(8) ? random.pick<std::int64_t>({c.experts, far}) : any;
  }
  return any;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const MoeCase& c) {
  return stream << "experts=" << c.experts << " choices=" << c.choices
                << " routes=" << static_cast<int>(c.routes) << (c.shares_factors ? " shared" : "")
                << (c.sets ? " sets" : "") << " limit=" << c.up.swiglu.limit << "\n  up: " << c.up
                << "\n  down: " << c.down;
}

PlacedExperts::PlacedExperts(Backend& backend, const MoeCase& c)
    : backend_(&backend),
      case_(c),
      up_{c.up},
      down_{c.down},
      out_(backend, c.up.out_type(), c.up.tokens, c.down.columns, c.up.out_layout),
      placed_experts_(backend, c.up.id_dtype, c.up.tokens * c.choices, 1, {}, c.up.bare_inputs),
      placed_weights_(backend, c.up.dtype, c.up.tokens, c.choices, c.up.id_layout,
                      c.up.bare_inputs),
      placed_ids_(backend, c.up.id_dtype, c.up.tokens, 1, c.up.id_layout, c.up.bare_inputs) {
  up_.c.out_dtype.reset();
  down_.c.out_dtype = DType::kFloat32;
  down_.c.dtype = c.up.dtype;
  down_.c.k = c.up.columns;
  down_.c.tokens = 0;
  down_.c.exact = false;  // the hidden state is no small integer
  down_.c.gate = Gate::kNone;
  down_.c.activation = Activation::kNone;
  place(up_, c.shares_factors, false);
  place(down_, false, c.shares_factors);
  args_ = {.x = add_input(up_.experts[0].x, c.up.dtype, c.up.x_layout).matrix(),
           .gate_up = up_.placed,
           .down = down_.placed,
           .expert_ids = in_rows(placed_experts_, c.up.tokens, c.choices),
           .expert_weights = placed_weights_.matrix(),
           .out = out_.matrix(),
           .activation = c.up.activation,
           .swiglu = c.up.swiglu,
           .batch_invariant = c.up.batch_invariant};
  if (up_.pool || down_.pool) args_.adapter_ids = placed_ids_.vector();
  reroute(c.routes, c.up.seed);
}

GuardedMatrix& PlacedExperts::add_input(const Matrix& values, DType dtype, Layout layout) {
  inputs_.emplace_back(*backend_, dtype, values.rows, values.columns, layout, case_.up.bare_inputs)
      .write(values);
  return inputs_.back();
}

TensorView PlacedExperts::add_experts(const Matrix& stacked, std::int64_t experts, DType dtype,
                                      Layout layout) {
  const TensorView flat = add_input(stacked, dtype, layout).matrix();
  const std::int64_t rows = stacked.rows / experts;
  return {flat.data,
          dtype,
          flat.device,
          {experts, rows, stacked.columns},
          {rows * flat.strides[0], flat.strides[0], 1}};
}

void PlacedExperts::draw(Projection& layer, bool shares_a, bool shares_b) const {
  layer.c.residual.reset();
  for (int expert = 0; expert < case_.experts; ++expert) {
    Case own = layer.c;
    own.seed += expert;
    if (expert > 0) own.tokens = 0;
    if (expert > 0) own.nan_token.reset();
    LayerData& data = layer.experts.emplace_back(own);
    for (std::size_t slot = 0; slot < data.slots.size(); ++slot) {
      for (std::size_t index = 0; index < data.slots[slot].size(); ++index) {
        SliceData& slice = data.slots[slot][index];
        const SliceData& first = layer.experts[0].slots[slot][index];
        slice.scale = first.scale;
        if (shares_a) slice.a = first.a;
        if (shares_b) slice.b = first.b;
      }
    }
  }
}

void PlacedExperts::place(Projection& layer, bool shares_a, bool shares_b) {
  draw(layer, shares_a, shares_b);
  const Case& c = layer.c;
  LayerData all = layer.experts[0];
  for (Matrix LayerData::*part : {&LayerData::weight, &LayerData::scales, &LayerData::zeros,
                                  &LayerData::global_divisors, &LayerData::bias}) {
    all.*part = stacked(layer.experts, part);
  }
  for (const LayerData& expert : std::span(layer.experts).subspan(1)) {
    all.groups.insert(all.groups.end(), expert.groups.begin(), expert.groups.end());
  }
  if (c.format == Format::kDense) {
    layer.placed.weight =
        WeightView::dense(add_experts(all.weight, case_.experts, c.dtype, c.weight_layout), c.gate);
  } else {
    layer.weight =
        pack_codes(c, all, case_.experts,
                   {.device = backend_->device(),
                    .stream = backend_->stream(),
                    .allocator = c.bare_inputs ? allocate : backend_->fenced_allocator()});
    layer.placed.weight = layer.weight->view();
  }
  if (c.bias) layer.placed.bias = add_input(all.bias, *c.bias, c.bias_layout).matrix();
  if (c.has_pool()) place_pool(layer, shares_a, shares_b);
}

void PlacedExperts::place_pool(Projection& layer, bool shares_a, bool shares_b) {
  const Case& c = layer.c;
  AdapterPool& pool = layer.pool.emplace(
      PoolOptions{.k = c.k,
                  .widths = c.slice_widths(),
                  .slots = c.slots(),
                  .max_rank = std::max(std::ranges::max(c.ranks) + c.spare_rank, 1),
                  .dtype = c.dtype,
                  .device = backend_->device(),
                  .stream = backend_->stream(),
                  .allocator = c.bare_inputs ? allocate : backend_->fenced_allocator(),
                  .reserve = case_.sets,
                  .experts = case_.experts});
  layer.placed.adapters = pool.view();
  for (std::size_t slot = 0; slot < c.ranks.size(); ++slot) {
    const AdapterSlices& first = layer.experts[0].slots[slot];
    std::vector<std::optional<AdapterSlice>> slices(first.size());
    for (std::size_t index = 0; index < first.size(); ++index) {
      const auto factors = [&](Matrix SliceData::*factor, bool shared) {
        const std::span experts = std::span(layer.experts).first(shared ? 1 : case_.experts);
        const auto of = [&](const LayerData& data) { return data.slots[slot][index].*factor; };
        return add_experts(stacked(experts, of), std::ssize(experts), DType::kFloat32, {});
      };
      if (first[index].a.rows == 0) continue;
      slices[index] = {factors(&SliceData::a, shares_a), factors(&SliceData::b, shares_b),
                       first[index].scale};
    }
    if (case_.sets) {
      pool.set(static_cast<std::int64_t>(slot), slices, backend_->stream());
    } else {
      pool.load(static_cast<std::int64_t>(slot), slices, backend_->stream());
    }
  }
}

void PlacedExperts::reroute(Routes routes, std::uint64_t seed) {
  Random random(seed);
  const Case& c = case_.up;
  expert_ids_.resize(c.tokens * case_.choices);
  std::ranges::generate(expert_ids_, [&] { return draw_expert(routes, case_, random); });
  expert_weights_ = {c.tokens, case_.choices};
  std::ranges::generate(expert_weights_.values,
                        [&] { return round_to(c.dtype, random.uniform()); });
  Case adapted = c;
  adapted.seed = seed;
  if (!c.has_pool()) adapted.ranks = case_.down.ranks;
  adapter_ids_ = draw_ids(adapted);
  placed_experts_.write(expert_ids_);
  placed_weights_.write(expert_weights_);
  placed_ids_.write(adapter_ids_);
}

std::optional<Plan> PlacedExperts::plan(std::string_view kernel) const {
  MoeArgs args = args_;
  args.kernel = kernel;
  try {
    return Plan(args);
  } catch (const InvalidArgument& error) {
    if (std::string_view(error.what()).find("cannot run this call") == std::string::npos) throw;
    return std::nullopt;
  }
}

bool PlacedExperts::is_routed(std::int64_t pair) const {
  return expert_ids_[pair] >= 0 && expert_ids_[pair] < case_.experts;
}

Matrix PlacedExperts::hidden_states(std::string_view kernel) {
  const Case& c = up_.c;
  const std::int64_t pairs = std::ssize(expert_ids_);
  std::vector<std::int64_t> tokens(pairs);
  std::vector<std::int64_t> ids(pairs);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    tokens[pair] = pair / case_.choices;
    ids[pair] = adapter_ids_[tokens[pair]];
  }
  // Codes, because a dense one might lack the alignment that the kernel needs.
  std::vector<std::int8_t> identity(c.columns * c.columns);
  for (std::int64_t i = 0; i < c.columns; ++i) identity[i * c.columns + i] = 1;
  const float one = 1;
  const Weight unchanged = pack_quantized(
      {identity.data(),
       DType::kInt8,
       Device{},
       {case_.experts, c.columns, c.columns},
       {0, c.columns, 1}},
      {&one, DType::kFloat32, Device{}, {case_.experts, c.columns, 1}, {0, 0, 0}}, std::nullopt,
      {.format = Format::kInt8, .device = backend_->device(), .stream = backend_->stream()});
  Matrix ones(pairs, 1);
  std::ranges::fill(ones.values, 1.0F);
  GuardedMatrix hidden(*backend_, c.dtype, pairs, c.columns, {});
  GuardedMatrix placed_ids(*backend_, DType::kInt64, pairs, 1, {});
  placed_ids.write(ids);

  MoeArgs args = args_;
  args.x = add_input(rows_at(up_.experts[0].x, tokens), c.dtype, {}).matrix();
  args.down = {unchanged.view()};
  args.expert_ids = in_rows(placed_experts_, pairs, 1);
  args.expert_weights = add_input(ones, DType::kFloat32, {}).matrix();
  args.out = hidden.matrix();
  args.adapter_ids = up_.pool ? std::optional(placed_ids.vector()) : std::nullopt;
  args.kernel = kernel;
  const Plan plan(args);
  const GuardedScratch scratch(*backend_, plan.scratch_bytes());
  hidden.restore();
  plan.run(scratch.get(), backend_->stream());
  return hidden.values(hidden.download());
}

Expected PlacedExperts::expected_of(const Projection& layer, const Matrix& inputs) const {
  const std::int64_t pairs = std::ssize(expert_ids_);
  Expected all{{pairs, layer.c.columns}, {pairs, layer.c.columns}};
  for (int expert = 0; expert < case_.experts; ++expert) {
    LayerData data = layer.experts[expert];
    std::vector<std::int64_t> own;
    std::vector<std::int64_t> rows;
    data.ids.clear();
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      if (expert_ids_[pair] != expert) continue;
      own.push_back(pair);
      rows.push_back(&layer == &up_ ? pair / case_.choices : pair);
      data.ids.push_back(layer.pool ? adapter_ids_[pair / case_.choices] : -1);
    }
    data.x = rows_at(inputs, rows);
    Case c = layer.c;
    c.tokens = data.x.rows;
    const auto [low, high] = reference(c, data);
    for (std::int64_t row = 0; row < c.tokens; ++row) {
      std::copy_n(low[row], c.columns, all.low[own[row]]);
      std::copy_n(high[row], c.columns, all.high[own[row]]);
    }
  }
  return all;
}

Expected PlacedExperts::weighted_sum(const Expected& outputs) const {
  const Case& c = case_.up;
  const std::int64_t columns = outputs.low.columns;
  const auto loaded = static_cast<std::int64_t>(std::max(c.ranks.size(), down_.c.ranks.size()));
  Expected sum{{c.tokens, columns}, {c.tokens, columns}};
  for (std::int64_t index = 0; index < c.tokens * columns; ++index) {
    const std::int64_t token = index / columns;
    double middle = adapter_ids_[token] >= loaded ? NAN : 0;
    double error = 0;
    for (int choice = 0; choice < case_.choices; ++choice) {
      const std::int64_t pair = token * case_.choices + choice;
      if (expert_ids_[pair] >= case_.experts) middle = NAN;
      if (!is_routed(pair)) continue;
      const double weight = expert_weights_[token][choice];
      const double low = weight * outputs.low[pair][index % columns];
      const double high = weight * outputs.high[pair][index % columns];
      middle += (low + high) / 2;
      // Its product, and each addition after it, may round.
      error += std::fabs(high - low) / 2 +
               case_.choices * 0x1p-24 * std::max(std::fabs(low), std::fabs(high));
    }
    sum.low.values[index] = round_to(c.out_type(), static_cast<float>(middle - error));
    sum.high.values[index] = round_to(c.out_type(), static_cast<float>(middle + error));
  }
  return sum;
}

std::string PlacedExperts::faults(std::string_view kernel, const std::function<void()>& launch) {
  out_.restore();
  launch();
  const GuardedMatrix::Image image = out_.download();
  if (!out_.guards_intact(image)) return "  it wrote outside out";

  // Either rounding of a hidden value may be right, so the second layer starts from the kernel's.
  const Matrix hidden = hidden_states(kernel);
  Matrix routed = hidden;
  for (std::int64_t pair = 0; pair < routed.rows; ++pair) {
    if (!is_routed(pair)) std::fill_n(routed[pair], routed.columns, 0.0F);
  }
  const std::string wrong = mismatches(expected_of(up_, up_.experts[0].x), routed);
  if (!wrong.empty()) return "  in the hidden state:\n" + wrong;
  return mismatches(weighted_sum(expected_of(down_, hidden)), out_.values(image));
}

}  // namespace linfuse::test
