#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iterator>
#include <numbers>
#include <sstream>

#include "core/fp8.h"

namespace linfuse::test {
namespace {

/// A whole fp32 ulp, not half of one, because tensor cores truncate.
constexpr double kUlp = 0x1p-23;
constexpr double kActivationUlps = 8;
constexpr double kSteepestActivation = 1.13;  // GELU's slope peaks at 1.129, SiLU's at 1.0998
constexpr std::int64_t kWorthThreads = 1 << 18;

struct Bounded {
  double value = 0;
  double error = 0;
};

/// A sum, and the sum of its terms' absolute values.
struct Sum {
  double value = 0;
  double magnitude = 0;
};

/// The magnitude allows for a kernel that subtracts `zero` after summing.
Sum dot(const float* x, const float* w, std::int64_t count, double zero = 0) {
  double value = 0;
  double magnitude = 0;
#pragma omp simd reduction(+ : value, magnitude)
  for (std::int64_t index = 0; index < count; ++index) {
    const double input = x[index];
    const double weight = w[index];
    value += input * (weight - zero);
    magnitude += std::fabs(input) * (std::fabs(weight) + std::fabs(zero));
  }
  return {value, magnitude};
}

/// Rounding errors grow like the square root of the number of terms. The worst case, linear in it,
/// would hide a dropped term. Multiples of `quantum` sum exactly while fp32 can count them.
double summation_error(const Case& c, double magnitude, std::int64_t terms, double quantum) {
  if (c.exact && magnitude < 0x1p24 * quantum) return 0;
  return (std::sqrt(terms) + 8) * kUlp * magnitude;
}

/// One product of the fp8 tensor cores aligns its 32 terms and the running sum to the largest of
/// them, and cuts each to 14 bits.
double fp8_truncation(const Case& c, const float* x, const float* w, std::int64_t count) {
  constexpr std::int64_t kStep = 32;
  constexpr std::int64_t kPromotedAfter = 128;
  double error = 0;
  double running = 0;
  for (std::int64_t first = 0; first < count; first += kStep) {
    if (first % kPromotedAfter == 0) running = 0;
    double largest = std::fabs(running);
    const std::int64_t end = std::min(first + kStep, count);
    for (std::int64_t k = first; k < end; ++k) {
      running += double{x[k]} * w[k];
      largest = std::max(largest, std::fabs(double{x[k]} * w[k]));
    }
    const bool whole_numbers_fit = c.exact && std::max(largest, std::fabs(running)) < 0x1p13;
    const double cut = static_cast<double>(end - first + 1) * largest + std::fabs(running);
    if (!whole_numbers_fit) error += 0x1p-13 * cut;
  }
  return error;
}

/// x · Aᵀ, which a kernel may round to x's type, before or after it applies the adapter's scale.
Bounded shrink(const Case& c, const float* x, const float* a) {
  const Sum sum = dot(x, a, c.k);
  const double error = summation_error(c, sum.magnitude, c.k, 1);
  if (c.exact && error == 0) {
    return {sum.value, std::fabs(round_to(c.dtype, static_cast<float>(sum.value)) - sum.value)};
  }
  const double half_ulp = c.dtype == DType::kBFloat16  ? 0x1p-8
                          : c.dtype == DType::kFloat16 ? 0x1p-11
                                                       : 0x1p-24;
  const double subnormal_step = c.dtype == DType::kFloat16 ? 0x1p-24 : 0;
  return {sum.value, error + half_ulp * (std::fabs(sum.value) + error) + subnormal_step};
}

Bounded rounded_to_fp32(Bounded result) {
  if (result.error == 0 && static_cast<float>(result.value) == result.value) return result;
  return {result.value, result.error + kUlp * std::fabs(result.value)};
}

double activation_of(Activation activation, double z) {
  switch (activation) {
    case Activation::kNone: break;
    case Activation::kRelu: return z < 0 ? 0 : z;
    case Activation::kSilu: return z / (1 + std::exp(-z));
    case Activation::kGelu: return z / 2 * std::erfc(-z / std::numbers::sqrt2);
    case Activation::kGeluTanh:
      return z / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z)));
  }
  return z;
}

Bounded activated(Activation activation, Bounded z) {
  const double value = activation_of(activation, z.value);
  if (activation == Activation::kNone || activation == Activation::kRelu) return {value, z.error};
  return {value, kSteepestActivation * z.error + kActivationUlps * kUlp * std::fabs(z.value)};
}

/// W8A8's codes of each token, and the scales of its groups.
struct QuantizedTokens {
  QuantizedTokens(const Case& c, const LayerData& data) {
    if (c.inputs == Inputs::kPlain) return;
    const std::int64_t span = c.group_size > 0 ? c.group_size : c.k;
    codes = data.x;
    scales = {c.tokens, data.scales.columns};
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      for (std::int64_t group = 0; group < scales.columns; ++group) {
        const std::span values(codes[token] + group * span, std::min(span, c.k - group * span));
        scales[token][group] = quantize(c.format == Format::kFp8, data.input_scale, values);
      }
    }
  }

  static float quantize(bool fp8, std::optional<float> fixed, std::span<float> values) {
    float largest = 0;
    for (const float value : values) largest = std::max(largest, std::fabs(value));
    const float scale = fixed.value_or(largest > 0 ? largest / (fp8 ? 448.0F : 127.0F) : 1);
    for (float& value : values) {
      value =
          fp8 ? fp8_to_float(float_to_fp8(value / scale, DType::kFloat8E4M3), DType::kFloat8E4M3)
              : std::clamp(std::nearbyint(value / scale), -128.0F, 127.0F);
    }
    return scale;
  }

  Matrix codes;
  Matrix scales;
};

class Reference {
 public:
  Reference(const Case& c, const LayerData& data)
      : c_(c), data_(data), quantized_(c, data), widths_(c.slice_widths()), shrunk_(c.tokens) {
#pragma omp parallel for schedule(dynamic) if (c.has_pool() && c.tokens * c.k * 16 > kWorthThreads)
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      if (data.ids[token] < 0 || is_bad(token)) continue;
      for (const SliceData& slice : data.slots[data.ids[token]]) {
        std::vector<Bounded>& values = shrunk_[token].emplace_back(slice.a.rows);
        for (int r = 0; r < slice.a.rows; ++r) values[r] = shrink(c, data.x[token], slice.a[r]);
      }
    }
  }

  [[nodiscard]] Bounded output(std::int64_t token, std::int64_t column) const {
    if (is_bad(token)) return {NAN, 0};
    if (c_.lora_only) return pre_activation(token, column);
    const bool interleaved = c_.gate == Gate::kInterleaved;
    const std::int64_t row = interleaved ? 2 * column : column;
    const auto [limit, alpha, beta] = c_.swiglu;
    Bounded z = pre_activation(token, row);
    z.value = std::min<double>(z.value, limit);
    // z · sigmoid(alpha · z) is SiLU(alpha · z) / alpha.
    Bounded y = activated(c_.activation,
                          alpha == 1 ? z : rounded_to_fp32({alpha * z.value, alpha * z.error}));
    y = {y.value / alpha, y.error / alpha};
    if (c_.gate != Gate::kNone) {
      Bounded up = pre_activation(token, row + (interleaved ? 1 : c_.columns));
      up.value = std::clamp<double>(up.value, -limit, limit);
      if (beta != 0) up = rounded_to_fp32({up.value + beta, up.error});
      y = rounded_to_fp32({y.value * up.value, std::fabs(y.value) * up.error +
                                                   (std::fabs(up.value) + up.error) * y.error});
    }
    if (data_.residual.rows == 0) return y;
    return rounded_to_fp32({y.value + data_.residual[token][column], y.error});
  }

 private:
  [[nodiscard]] bool is_bad(std::int64_t token) const {
    const std::int64_t id = data_.ids[token];
    return id >= std::ssize(data_.slots) || (id >= 0 && data_.slots[id].empty());
  }

  /// A sum, and what its operands' rounding may add to its error.
  struct Terms {
    Sum sum;
    double inherited_error = 0;

    void add(double term) { sum = {sum.value + term, sum.magnitude + std::fabs(term)}; }
    void scale(double factor) {
      sum = {sum.value * factor, sum.magnitude * std::fabs(factor)};
      inherited_error *= std::fabs(factor);
    }
  };

  [[nodiscard]] Terms grouped_product(std::int64_t token, std::int64_t row) const {
    Terms terms;
    for (std::int64_t k = 0; k < c_.k; ++k) {
      const std::int64_t group = data_.groups[k];
      const double zero = c_.zero_point ? data_.zeros[row][group] : 0;
      float scale = data_.scales[row][group];
      if (c_.format == Format::kNvfp4) scale /= data_.global_divisors[row][0];
      const double weight = (data_.weight[row][k] - zero) * scale;
      terms.add(data_.x[token][k] * weight);
      if (!c_.weights_may_round) continue;
      terms.inherited_error +=
          std::fabs(data_.x[token][k] * (round_to(c_.dtype, static_cast<float>(weight)) - weight));
    }
    return terms;
  }

  /// A kernel either multiplies the codes, or rounds both operands with their scales in them.
  [[nodiscard]] Terms block_product(std::int64_t token, std::int64_t row) const {
    Terms terms;
    double rounded = 0;
    double truncation = 0;
    for (std::int64_t first = 0; first < c_.k; first += c_.group_size) {
      const float* x = quantized_.codes[token] + first;
      const float* w = data_.weight[row] + first;
      const float x_scale = quantized_.scales[token][first / c_.group_size];
      const float w_scale = data_.scales[row][first / c_.group_size];
      const std::int64_t count = std::min<std::int64_t>(c_.group_size, c_.k - first);
      for (std::int64_t k = 0; k < count; ++k) {
        terms.add(double{x[k]} * x_scale * w[k] * w_scale);
        rounded += double{round_to(c_.dtype, x[k] * x_scale)} * round_to(c_.dtype, w[k] * w_scale);
      }
      truncation += fp8_truncation(c_, x, w, count) * std::fabs(x_scale * w_scale);
    }
    terms.inherited_error =
        std::max(c_.weights_may_round ? std::fabs(rounded - terms.sum.value) : 0,
                 c_.fp8_sums_may_truncate ? truncation : 0);
    return terms;
  }

  /// In `add_lora`, y stands for it.
  [[nodiscard]] Terms base_product(std::int64_t token, std::int64_t row) const {
    Terms terms;
    if (c_.lora_only) {
      terms.add(data_.residual[token][row]);
      return terms;
    }
    const bool plain = c_.inputs == Inputs::kPlain;
    if (c_.group_size > 0) return plain ? grouped_product(token, row) : block_product(token, row);
    terms.sum = dot(plain ? data_.x[token] : quantized_.codes[token], data_.weight[row], c_.k,
                    data_.zeros.rows > 0 ? *data_.zeros[row] : 0);
    if (!plain && c_.format == Format::kFp8 && c_.fp8_sums_may_truncate) {
      terms.inherited_error = fp8_truncation(c_, quantized_.codes[token], data_.weight[row], c_.k);
    }
    if (data_.scales.rows > 0) terms.scale(data_.scales[row][0]);
    if (!plain) terms.scale(quantized_.scales[token][0]);
    return terms;
  }

  [[nodiscard]] Bounded pre_activation(std::int64_t token, std::int64_t row) const {
    Terms terms = base_product(token, row);
    const double bias = c_.bias ? data_.bias[0][row] : 0;
    double quantum = c_.group_size > 0       ? 0x1p-7
                     : data_.scales.rows > 0 ? std::min(std::fabs(data_.scales[row][0]), 0.5F)
                                             : 0.5;
    std::int64_t count = c_.k;
    if (data_.ids[token] >= 0) {
      std::size_t index = 0;
      while (row >= widths_[index]) row -= widths_[index++];
      const SliceData& slice = data_.slots[data_.ids[token]][index];
      count += slice.a.rows;
      for (int r = 0; r < slice.a.rows; ++r) {
        const double factor = double{slice.scale} * slice.b[row][r];
        terms.add(factor * shrunk_[token][index][r].value);
        terms.inherited_error += std::fabs(factor) * shrunk_[token][index][r].error;
      }
      if (slice.gain.rows > 0) {
        // A kernel may give the gain to the layer's bias and take it back, or add y's in two parts.
        const double passing =
            std::fabs(c_.lora_only ? terms.sum.magnitude : bias * slice.gain[0][row]);
        terms.scale(slice.gain[0][row]);
        terms.sum.magnitude += passing;
        quantum /= 2;
      }
      if (slice.bias.rows > 0) terms.add(slice.bias[0][row]);
    }
    terms.add(bias);
    return {terms.sum.value,
            terms.inherited_error + summation_error(c_, terms.sum.magnitude, count, quantum)};
  }

  const Case& c_;
  const LayerData& data_;
  QuantizedTokens quantized_;
  std::vector<std::int64_t> widths_;
  std::vector<std::vector<std::vector<Bounded>>> shrunk_;  // [token][slice][rank]
};

}  // namespace

Expected reference(const Case& c, const LayerData& data) {
  const Reference layer(c, data);
  Expected expected{{c.tokens, c.columns}, {c.tokens, c.columns}};
#pragma omp parallel for schedule(static) if (c.tokens * c.n() * (c.k + 64) > kWorthThreads)
  for (std::int64_t column = 0; column < c.columns; ++column) {
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      const auto [value, error] = layer.output(token, column);
      expected.low[token][column] = round_to(c.out_type(), static_cast<float>(value - error));
      expected.high[token][column] = round_to(c.out_type(), static_cast<float>(value + error));
    }
  }
  return expected;
}

std::string mismatches(const Expected& expected, const Matrix& actual) {
  constexpr std::int64_t kShown = 4;
  if (actual.rows != expected.low.rows || actual.columns != expected.low.columns) {
    return "the output has the wrong shape";
  }
  std::ostringstream text;
  std::int64_t count = 0;
  std::int64_t last = 0;
  for (std::int64_t index = 0; index < std::ssize(actual.values); ++index) {
    const float value = actual.values[index];
    const float low = expected.low.values[index];
    const float high = expected.high.values[index];
    if (std::isnan(low) ? std::isnan(value) : low <= value && value <= high) continue;
    last = index;
    if (++count > kShown) continue;
    text << std::setprecision(9) << "  [" << index / actual.columns << ", "
         << index % actual.columns << "] is " << value << ", expected " << low << " to " << high
         << '\n';
  }
  if (count > 0) {
    text << "  " << count << " of " << actual.values.size() << " are wrong, the last at ["
         << last / actual.columns << ", " << last % actual.columns << "]";
  }
  return text.str();
}

}  // namespace linfuse::test
