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
#define LINFUSE_SCHEME_SCHEMA                                                                    \
  "int format, int gate, int k, int group_size, int activations, float? activation_scale, bool " \
  "fits_float16"

struct Scheme {
  Format format = Format::kDense;
  Gate gate = Gate::kNone;
  std::int64_t k = 0;
  std::int64_t group_size = 0;
  Format activations = Format::kDense;
  std::optional<double> activation_scale;
  bool fits_float16 = false;

  static Scheme take(Stack& stack);
  /// From the same fields as integers. A scale is its float's bits, or negative for none.
  static Scheme of(IntSpan fields);
  static constexpr std::size_t kFields = 7;

  [[nodiscard]] std::optional<ActivationQuantization> quantization() const;
};

// `weight` is a dense weight's parts, or the codes.
#define LINFUSE_WEIGHT_SCHEMA \
  "Tensor[] weight, Tensor? scales, Tensor? zeros, Tensor? places, " LINFUSE_SCHEME_SCHEMA

struct WeightOperands {
  std::vector<Tensor> matrices;
  Optional scales;
  Optional zeros;
  Optional places;
  Scheme scheme;

  static WeightOperands take(Stack& stack);

  [[nodiscard]] WeightView view(Arguments& arguments) const;
};

#define LINFUSE_POOL_SCHEMA \
  "Tensor? table, int pool_k, int pool_n, int slices, int slots, int max_rank, int pool_dtype"

struct PoolOperands {
  static constexpr std::size_t kFields = 6;

  Optional table;
  std::array<std::int64_t, kFields> fields{};

  static PoolOperands take(Stack& stack);
  static Ints fields_of(const PoolView& pool);

  /// Nothing without a table.
  [[nodiscard]] std::optional<PoolView> view(const Arguments& arguments) const;
};

}  // namespace linfuse::binding
