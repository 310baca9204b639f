#include "support/layer_data.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "core/dtype.h"
#include "support/random.h"

namespace linfuse::test {
namespace {

constexpr std::int64_t kWorthThreads = 1 << 16;

template <class Draw>
Matrix draw_matrix(std::int64_t rows, std::int64_t columns, Random& seeds, const Draw& draw) {
  Matrix matrix(rows, columns);
  const std::uint64_t seed = seeds.next();
#pragma omp parallel for if (rows * columns > kWorthThreads)
  for (std::int64_t row = 0; row < rows; ++row) {
    Random random(seed + row);
    std::generate_n(matrix[row], columns, [&] { return static_cast<float>(draw(random)); });
  }
  return matrix;
}

/// Values whose sum over `terms` products is near 1, where the activations bend.
Matrix draw_values(const Case& c, DType dtype, std::int64_t rows, std::int64_t columns,
                   std::int64_t terms, Random& seeds) {
  const float size = std::sqrt(3.0F / static_cast<float>(std::max<std::int64_t>(terms, 1)));
  const int largest = terms == 1 ? 2 : 1;
  return draw_matrix(rows, columns, seeds, [&](Random& random) {
    return c.exact ? static_cast<float>(random.between(-largest, largest))
                   : round_to(dtype, size * random.uniform());
  });
}

void draw_int8(const Case& c, Random& seeds, LayerData& data) {
  data.weight =
      draw_matrix(c.n(), c.k, seeds, [](Random& random) { return random.between(-128, 127); });
  const float typical = 1.0F / (74.0F * std::sqrt(static_cast<float>(c.k + 1)));
  data.scales = draw_matrix(c.n(), 1, seeds, [&](Random& random) {
    return c.exact ? random.pick({0x1p-5F, 0x1p-6F, -0x1p-7F})
                   : typical * (1.0F + 0.5F * random.uniform());
  });
  if (!c.zero_point) return;
  data.zeros = draw_matrix(c.n(), 1, seeds, [](Random& random) {
    return random.one_in(4) ? random.pick({-128, 127, 128}) : random.between(-128, 128);
  });
}

std::vector<int> slice_ranks(const Case& c, std::size_t adapter) {
  std::vector<int> ranks(c.slice_widths().size(), c.ranks[adapter]);
  if (!c.uneven_slices || c.ranks[adapter] == 0) return ranks;
  for (std::size_t slice = 0; slice < ranks.size(); ++slice) {
    const bool skipped = ranks.size() > 1 && (adapter + slice) % 3 == 1;
    ranks[slice] = skipped ? 0 : c.ranks[(adapter + slice) % c.ranks.size()];
  }
  return ranks;
}

std::int64_t draw_id(const Case& c, std::int64_t token, Random& random) {
  const auto count = static_cast<int>(c.ranks.size());
  const std::int64_t any = random.between(0, count - 1);
  // Cut to 32 bits, this would be slot 0.
  const std::int64_t far = c.id_dtype == DType::kInt64 ? std::int64_t{1} << 32 : INT32_MAX;
  switch (c.ids) {
    case Ids::kAllLast: return count - 1;
    case Ids::kAlternating: return (token + 1) % std::min(count, 2);
    case Ids::kShuffled: return any;
    case Ids::kRuns: return count - 1 - token * count / c.tokens;
    case Ids::kRunsThenSingles:
      return 4 * token < 3 * c.tokens ? (4 * token / c.tokens + 1) % count
                                      : random.between(-1, count - 1);
    case Ids::kSomeNegative: return random.one_in(3) ? random.pick({-1L, -2L, -far}) : any;
    case Ids::kAllNegative: return -1;
    case Ids::kSomeBad:
      return token == c.tokens / 2 || random.one_in(8)
                 ? random.pick<std::int64_t>({c.slots() - 1, c.slots(), far})
                 : random.between(-1, count - 1);
  }
  return any;
}

/// Adding zero to these, or passing them through fp32, would change their bits.
void make_unadapted_rows_fragile(LayerData& data) {
  for (std::int64_t token = 0; token < data.residual.rows; ++token) {
    if (data.ids[token] >= 0) continue;
    for (std::int64_t column = 0; column < data.residual.columns; ++column) {
      data.residual[token][column] = column % 2 == 0 ? -0.0F : NAN;
    }
  }
}

}  // namespace

float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat16) return float16_to_float(float_to_float16(value));
  return dtype == DType::kBFloat16 ? bfloat16_to_float(float_to_bfloat16(value)) : value;
}

AdapterSlices draw_adapter(const Case& c, const std::vector<int>& slice_ranks, std::uint64_t seed) {
  Random seeds(seed);
  const std::vector<std::int64_t> widths = c.slice_widths();
  AdapterSlices slices(widths.size());
  for (std::size_t index = 0; index < slices.size(); ++index) {
    const int rank = slice_ranks[index];
    slices[index] = {
        .a = draw_values(c, c.dtype, rank, c.k, c.k, seeds),
        .b = draw_values(c, c.dtype, widths[index], rank, rank, seeds),
        .scale = c.exact ? seeds.pick({0.5F, -1.0F, 2.0F}) : 1.0F + 0.5F * seeds.uniform()};
  }
  return slices;
}

std::vector<std::int64_t> draw_ids(const Case& c) {
  Random random(~c.seed);
  std::vector<std::int64_t> ids(c.tokens, -1);
  if (!c.has_pool()) return ids;
  for (std::int64_t token = 0; token < c.tokens; ++token) ids[token] = draw_id(c, token, random);
  return ids;
}

LayerData::LayerData(const Case& c) : ids(draw_ids(c)) {
  Random seeds(c.seed);
  x = draw_values(c, c.dtype, c.tokens, c.k, 1, seeds);
  if (c.nan_token) x[*c.nan_token][seeds.between(0, 1) * (c.k - 1)] = NAN;
  if (!c.lora_only && c.format == Format::kInt8) draw_int8(c, seeds, *this);
  if (!c.lora_only && c.format == Format::kDense) {
    weight = draw_values(c, c.dtype, c.n(), c.k, c.k, seeds);
  }
  if (c.bias) bias = draw_values(c, *c.bias, 1, c.n(), 1, seeds);
  if (const std::optional<DType> dtype = c.in_place() ? c.out_type() : c.residual) {
    residual = draw_values(c, *dtype, c.tokens, c.columns, 1, seeds);
  }
  if (c.lora_only) make_unadapted_rows_fragile(*this);
  slots.resize(c.slots());
  for (std::size_t adapter = 0; adapter < c.ranks.size(); ++adapter) {
    slots[adapter] = draw_adapter(c, slice_ranks(c, adapter), seeds.next());
  }
}

}  // namespace linfuse::test
