#include "support/layer_data.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "core/fp8.h"
#include "ops/describe_weight.h"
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

/// Returns the number of groups.
std::int64_t draw_groups(const Case& c, Random& seeds, LayerData& data) {
  const std::int64_t whole = c.order == Order::kShard ? 3 * c.k : c.k;
  data.groups.resize(whole);
  for (int k = 0; k < whole && c.group_size > 0; ++k) {
    data.groups[k] = k / c.group_size;
    if (c.order != Order::kPlain) std::swap(data.groups[k], data.groups[seeds.between(0, k)]);
  }
  data.groups.resize(c.k);
  return c.group_size > 0 ? ceil_div(whole, c.group_size) : 1;
}

/// Any finite one, or for exact sums a whole number.
float draw_fp8(const Case& c, Random& random) {
  if (c.exact) return static_cast<float>(random.between(-15, 15) * random.pick({1, 8}));
  const auto bits = static_cast<std::uint8_t>(random.between(0, 126) + random.pick({0, 128}));
  return fp8_to_float(bits, DType::kFloat8E4M3);
}

/// By their bits, and written out here so as not to trust the library's.
std::span<const float> four_bit_values(Format format) {
  static constexpr std::array kE2M1{0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
                                    -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};
  static constexpr std::array kNf4{-1.0F,         -0.696192801F, -0.525073051F,  -0.394917488F,
                                   -0.284441382F, -0.18477343F,  -0.0910500363F, 0.0F,
                                   0.0795802996F, 0.160930201F,  0.246112302F,   0.337915242F,
                                   0.440709829F,  0.562617004F,  0.722956836F,   1.0F};
  if (format == Format::kNf4) return kNf4;
  return format == Format::kMxfp4 || format == Format::kNvfp4 ? kE2M1 : std::span<const float>();
}

void draw_four_bit_floats(const Case& c, Random& seeds, LayerData& data) {
  const bool few_are_exact = c.exact && c.format == Format::kNf4;
  data.weight = draw_matrix(c.n(), c.k, seeds, [&](Random& random) {
    return four_bit_values(
        c.format)[few_are_exact ? random.pick({0, 7, 15}) : random.between(0, 15)];
  });
  const float typical =
      (c.format == Format::kNf4 ? 2.0F : 0.4F) / std::sqrt(static_cast<float>(c.k + 1));
  data.scales = draw_matrix(c.n(), draw_groups(c, seeds, data), seeds, [&](Random& random) {
    if (c.exact) return random.pick({0x1p-3F, 0x1p-4F, 0x1p-5F});
    if (c.format == Format::kNf4)
      return round_to(c.scale_dtype, typical * (1 + random.uniform() / 2));
    if (c.format == Format::kNvfp4) return draw_fp8(c, random);
    return std::ldexp(1.0F, std::ilogb(typical) + random.between(-3, 1));
  });
  if (c.format != Format::kNvfp4) return;
  data.global_divisors = draw_matrix(c.n(), 1, seeds, [&](Random& random) {
    return c.exact ? random.pick({0.5F, 1.0F, 2.0F}) : (128 + 64 * random.uniform()) / typical;
  });
}

void draw_codes(const Case& c, Random& seeds, LayerData& data) {
  if (!four_bit_values(c.format).empty()) return draw_four_bit_floats(c, seeds, data);
  const int reach = c.format == Format::kInt4 ? 8 : 128;
  data.weight = draw_matrix(c.n(), c.k, seeds, [&](Random& random) {
    return c.format == Format::kFp8 ? draw_fp8(c, random)
                                    : static_cast<float>(random.between(-reach, reach - 1));
  });
  const std::int64_t groups = draw_groups(c, seeds, data);
  const float typical =
      1.73F / (static_cast<float>(reach) * std::sqrt(static_cast<float>(c.k + 1)));
  data.scales = draw_matrix(c.n(), groups, seeds, [&](Random& random) {
    return c.exact ? random.pick({0x1p-5F, 0x1p-6F, -0x1p-7F})
                   : round_to(c.scale_dtype, typical * (1.0F + 0.5F * random.uniform()));
  });
  for (std::int64_t row = 0; row < c.n(); ++row) {
    if (row % c.block_rows != 0) std::copy_n(data.scales[row - 1], groups, data.scales[row]);
  }
  if (c.inputs == Inputs::kQuantizedStatically) {
    // The largest inputs are beyond the grid.
    data.input_scale = c.exact ? 0.5F : c.format == Format::kFp8 ? 0.0035F : 0.012F;
  }
  if (!c.zero_point) return;
  data.zeros = draw_matrix(c.n(), groups, seeds, [&](Random& random) {
    return random.one_in(4) ? random.pick({-reach, reach - 1, reach})
                            : random.between(-reach, reach);
  });
}

void draw_adjustments(const Case& c, Random& seeds, SliceData& slice) {
  if (!seeds.one_in(3)) {
    slice.gain = draw_matrix(1, slice.b.rows, seeds, [&](Random& random) {
      return c.exact ? random.pick({0.5F, -1.0F, 2.0F}) : 1.0F + 0.75F * random.uniform();
    });
  }
  if (seeds.one_in(2)) slice.bias = draw_values(c, DType::kFloat32, 1, slice.b.rows, 1, seeds);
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

/// Turns `data.x` into its norm. Each weight is drawn until no value in its column lies so near a
/// tie that fp32's errors could round it otherwise, which leaves one right answer.
void draw_norm(const Case& c, Random& seeds, LayerData& data) {
  constexpr double kMargin = 0x1p-20;
  NormInputs& norm = data.norm;
  norm = {.x = data.x, .sum = data.x, .weight = {1, c.k}, .eps = seeds.pick({1e-6F, 0.25F})};
  if (c.norm != Norm::kAlone) norm.residual = draw_values(c, c.dtype, c.tokens, c.k, 1, seeds);
  for (std::size_t i = 0; i < norm.residual.values.size(); ++i) {
    norm.sum.values[i] = round_to(c.dtype, norm.x.values[i] + norm.residual.values[i]);
  }
  std::vector<double> factors(c.tokens);
  for (std::int64_t token = 0; token < c.tokens; ++token) {
    double squares = 0;
    for (const double value : std::span(norm.sum[token], c.k)) squares += value * value;
    factors[token] = 1 / std::sqrt(squares / static_cast<double>(c.k) + norm.eps);
  }
  const auto fill_column = [&](std::int64_t k) {
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      const double value = double{norm.sum[token][k]} * norm.weight[0][k] * factors[token];
      const auto near = [&](double by) {
        return round_to(c.dtype, static_cast<float>(value * by));
      };
      data.x[token][k] = near(1);
      const bool is_clear = near(1 - kMargin) == near(1 + kMargin) || std::isnan(value);
      if (c.dtype != DType::kFloat32 && !is_clear) return false;
    }
    return true;
  };
  for (std::int64_t k = 0; k < c.k; ++k) {
    do {
      norm.weight[0][k] = round_to(c.norm_dtype, 1.5F * seeds.uniform());
    } while (!fill_column(k));
  }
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

std::vector<std::uint8_t> code_bytes(const Case& c, const LayerData& data) {
  std::vector<std::uint8_t> bytes(data.weight.values.size());
  std::ranges::transform(data.weight.values, bytes.begin(), [&](float code) {
    if (const std::span values = four_bit_values(c.format); !values.empty()) {
      const auto found = std::ranges::find(values, bits_of(code), bits_of);
      return static_cast<std::uint8_t>(found - values.begin());
    }
    return c.format == Format::kFp8 ? float_to_fp8(code, DType::kFloat8E4M3)
                                    : static_cast<std::uint8_t>(static_cast<int>(code));
  });
  return bytes;
}

Weight pack_codes(const Case& c, const LayerData& data, PackOptions options) {
  return pack_codes(c, data, 0, std::move(options));
}

Weight pack_codes(const Case& c, const LayerData& data, std::int64_t experts, PackOptions options) {
  const auto view = [&](const void* values, DType dtype, std::vector<std::int64_t> sizes) {
    if (experts > 0) sizes.insert(sizes.begin(), experts);
    return TensorView(values, dtype, Device{}, sizes);
  };
  options.format = c.format;
  options.gate = c.gate;
  options.group_size = c.group_size;
  if (c.order != Order::kPlain) options.g_idx = view(data.groups.data(), DType::kInt32, {c.k});
  if (c.inputs != Inputs::kPlain) options.activations = {c.format, data.input_scale};
  if (c.format == Format::kNvfp4) {
    options.global_divisor = view(data.global_divisors[0], DType::kFloat32, {c.n()});
  }
  std::vector<float> scale_memory(data.scales.values.size());
  for (std::int64_t index = 0; index < std::ssize(scale_memory); ++index) {
    store_float(scale_memory.data(), c.scale_dtype, index, data.scales.values[index]);
  }
  const std::vector<std::uint8_t> codes = code_bytes(c, data);
  const std::vector table{c.n(), data.scales.columns};
  return pack_quantized(
      view(codes.data(), info_of(c.format).code_dtype(), {c.n(), c.k}),
      view(scale_memory.data(), c.scale_dtype, table),
      c.zero_point ? std::optional(view(data.zeros[0], DType::kFloat32, table)) : std::nullopt,
      options);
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
    if (c.large_shrunk) {
      // A's own values stay within fp16, so x has the rest of the factor.
      for (float& value : slices[index].a.values) value *= 0x1p12F;
      for (float& value : slices[index].b.values) value = round_to(c.dtype, value * 0x1p-12F);
    }
    if (c.adjusted && rank > 0) draw_adjustments(c, seeds, slices[index]);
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
  if (c.large_shrunk) {
    for (float& value : x.values) value *= 32;
  }
  if (c.nan_token) x[*c.nan_token][seeds.between(0, 1) * (c.k - 1)] = NAN;
  if (c.norm != Norm::kNone) draw_norm(c, seeds, *this);
  if (!c.lora_only && c.format != Format::kDense) draw_codes(c, seeds, *this);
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
