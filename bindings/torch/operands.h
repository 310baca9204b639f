// A weight and a pool as ops take them: the schema of each, beside the struct that it fills.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <array>

#include "convert.h"

namespace linfuse::binding {

/// Takes an op's operands over from its stack, in order. None of that throws, so take them all
/// before anything that can, and none is leaked.
class Stack {
 public:
  Stack(StableIValue* values, std::uint64_t count) : values_(values), count_(count) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(values_[taken_++]);
  }

  /// For an operand that a shorter overload lacks.
  Optional take_if_any() { return taken_ < count_ ? take<Optional>() : std::nullopt; }

  template <class T>
  void give(const T& result, int index = 0) const {
    values_[index] = torch::stable::detail::from(result);
  }

 private:
  StableIValue* values_;
  std::uint64_t count_;
  std::uint64_t taken_ = 0;
};

// Enums go as their values. `activations` is a format, or the dense one for none.
// `p` starts each name, for an op with two weights.
#define LINFUSE_SCHEME_SCHEMA LINFUSE_SCHEME_SCHEMA_OF("")
#define LINFUSE_SCHEME_SCHEMA_OF(p)                                         \
  "int " p "format, int " p "gate, int " p "k, int " p "group_size, int " p \
  "activations, float? " p "activation_scale, bool " p "fits_float16, bool " p "has_block_scales"

struct Scheme {
  Format format = Format::kDense;
  Gate gate = Gate::kNone;
  std::int64_t k = 0;
  std::int64_t group_size = 0;
  Format activations = Format::kDense;
  std::optional<double> activation_scale;
  bool fits_float16 = false;
  bool has_block_scales = false;

  static Scheme take(Stack& stack);
  /// From the same fields as integers. A scale is its float's bits, or negative for none.
  static Scheme of(IntSpan fields);
  static constexpr std::size_t kFields = 8;

  [[nodiscard]] std::optional<ActivationQuantization> quantization() const;
};

// `weight` is a dense weight's parts, or the codes.
#define LINFUSE_WEIGHT_SCHEMA LINFUSE_WEIGHT_SCHEMA_OF("")
#define LINFUSE_WEIGHT_SCHEMA_OF(p)                                                                \
  "Tensor[] " p "weight, Tensor? " p "scales, Tensor? " p "zeros, Tensor? " p "places, Tensor? " p \
  "global_scales, " LINFUSE_SCHEME_SCHEMA_OF(p)

struct WeightOperands {
  std::vector<Tensor> matrices;
  Optional scales;
  Optional zeros;
  Optional places;
  Optional global_scales;
  Scheme scheme;

  static WeightOperands take(Stack& stack);

  [[nodiscard]] WeightView view(Arguments& arguments, std::string_view name = "weight") const;
};

#define LINFUSE_POOL_SCHEMA LINFUSE_POOL_SCHEMA_OF("")
#define LINFUSE_POOL_SCHEMA_OF(p)                                                                 \
  "Tensor? " p "table, int " p "pool_k, int " p "pool_n, int " p "slices, int " p "slots, int " p \
  "max_rank, int " p "pool_dtype, int " p "experts"

struct PoolOperands {
  static constexpr std::size_t kFields = 7;

  Optional table;
  std::array<std::int64_t, kFields> fields{};

  static PoolOperands take(Stack& stack);
  static Ints fields_of(const PoolView& pool);

  /// Nothing without a table.
  [[nodiscard]] std::optional<PoolView> view(const Arguments& arguments) const;
};

/// The kernel, its tiling and its scratch bytes, then a name and a reason for each other kernel.
std::vector<std::string> fields_of(const Explanation& explanation);

}  // namespace linfuse::binding
