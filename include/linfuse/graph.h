// A small typed graph of the operations around linear layers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "linfuse/linear.h"
#include "linfuse/memory.h"
#include "linfuse/tensor.h"

namespace linfuse::graph {

/// A node and its one result, numbered in the order of their making.
using Value = int;
inline constexpr Value kNoValue = -1;

/// A size, or a name for one that the inputs of each run give.
struct Axis {
  // NOLINTBEGIN(google-explicit-constructor): so that a shape reads {"tokens", 64}
  Axis(std::int64_t size) : size(size) {}
  Axis(int size) : size(size) {}
  Axis(std::string symbol) : symbol(std::move(symbol)) {}
  Axis(const char* symbol) : symbol(symbol) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool is_symbolic() const { return !symbol.empty(); }
  bool operator==(const Axis&) const = default;

  std::int64_t size = -1;
  std::string symbol;
};

struct Type {
  DType dtype = DType::kFloat32;
  std::vector<Axis> shape;

  bool operator==(const Type&) const = default;
};

/// Writes `out`, which is row-major, on `stream`. The views last only as long as the call. It must
/// not use the Executor that calls it.
using OpaqueFunction =
    std::function<void(std::span<const TensorView> operands, const TensorView& out, Stream stream)>;

struct Body;

/// Each method infers the type of its result, or throws InvalidArgument and adds nothing.
class Graph {
 public:
  LINFUSE_API Graph();
  LINFUSE_API Graph(Graph&& other) noexcept;
  LINFUSE_API Graph& operator=(Graph&& other) noexcept;
  LINFUSE_API ~Graph();

  LINFUSE_API Value input(std::string name, Type type);
  /// `data` is not copied. It must last, unchanged, as long as the graph and all that is made of
  /// it; they keep `owner` that long.
  LINFUSE_API Value constant(const TensorView& data, Buffer owner = nullptr);
  /// An fp32 constant with no axes.
  LINFUSE_API Value scalar(float value);

  /// As `linfuse::matmul`. By default the result has the operands' dtype; int32 for int8, and fp32
  /// for fp8.
  LINFUSE_API Value matmul(Value a, Value b, std::optional<DType> dtype = std::nullopt);
  /// Swaps two axes. Negative ones count from the end.
  LINFUSE_API Value transpose(Value x, int first = -2, int second = -1);
  /// These two broadcast and promote as PyTorch does.
  LINFUSE_API Value add(Value a, Value b);
  LINFUSE_API Value multiply(Value a, Value b);
  LINFUSE_API Value activation(Value x, Activation activation);
  LINFUSE_API Value cast(Value x, DType dtype);
  /// (x - zero) · scale. Each has no axes, or one as long as x's `axis`; `zero` may be kNoValue.
  LINFUSE_API Value dequantize(Value x, Value scale, Value zero, int axis, DType dtype);
  /// x · weight / sqrt(mean(x²) + eps) along the last axis, in x's dtype.
  LINFUSE_API Value rms_norm(Value x, Value weight, float eps);
  /// Anything else. If it `has_effects`, it is kept even if unused, and no work is moved across it.
  /// Only an Executor needs `function`.
  LINFUSE_API Value opaque(std::string name, std::vector<Value> operands, Type type,
                           OpaqueFunction function = nullptr, bool has_effects = false);
  /// Appends to the results.
  LINFUSE_API void output(Value value);

  [[nodiscard]] LINFUSE_API const Type& type(Value value) const;
  [[nodiscard]] LINFUSE_API std::string text() const;
  [[nodiscard]] LINFUSE_API std::string graphviz() const;

 private:
  friend class Program;

  std::unique_ptr<Body> body_;
};

}  // namespace linfuse::graph
