// Between PyTorch's stable types and linfuse's views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "linfuse/linfuse.h"

namespace linfuse::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Ints = std::vector<std::int64_t>;
using IntSpan = std::span<const std::int64_t>;

/// Turns the arguments of one op into views, and keeps alive any copy that this takes.
class Arguments {
 public:
  /// Also gives the op PyTorch's number of threads.
  explicit Arguments(std::string_view operation);

  [[nodiscard]] DType dtype(std::string_view name, ScalarType type) const;
  [[nodiscard]] TensorView view(std::string_view name, const Tensor& tensor) const;
  [[nodiscard]] std::optional<TensorView> view(std::string_view name,
                                               const std::optional<Tensor>& tensor) const {
    return tensor ? std::optional(view(name, *tensor)) : std::nullopt;
  }
  /// A view of `tensor`, or of a contiguous copy if kernels cannot walk its strides.
  TensorView row_major(std::string_view name, const Tensor& tensor);
  std::optional<TensorView> row_major(std::string_view name, const std::optional<Tensor>& tensor);
  TensorView ids(const Tensor& ids, std::string_view name = "adapter_ids");

  [[noreturn]] void fail(std::string_view name, const std::string& problem) const;

 private:
  TensorView contiguous(std::string_view name, const Tensor& tensor);

  std::string_view operation_;
  std::vector<Tensor> copies_;
};

/// A tensor that an op writes, through a contiguous copy if kernels cannot walk its strides.
class Output {
 public:
  Output(const Arguments& arguments, std::string_view name, const Tensor& tensor);

  [[nodiscard]] const TensorView& view() const { return view_; }
  void write_back() const;

 private:
  Tensor tensor_;
  std::optional<Tensor> copy_;
  TensorView view_;
};

/// Optional, as older PyTorch headers leak every string that they unbox.
using KernelName = std::optional<std::string>;

inline std::string_view forced_kernel(const KernelName& name) {
  return name ? std::string_view(*name) : std::string_view();
}

Device device_of(const Tensor& like);
Tensor empty(torch::headeronly::IntHeaderOnlyArrayRef sizes, DType dtype, Device device,
             bool pinned = false);

/// A tensor over memory that it does not own.
Tensor borrow(const TensorView& view);

/// An Allocator over PyTorch's own, and the byte tensor behind one of its buffers.
Buffer allocate_tensor(std::size_t bytes, Device device);
const Tensor& tensor_of(const Buffer& buffer);
Buffer allocate_pinned_tensor(std::size_t bytes, Device device);

/// An output for `x`: its leading axes, and `columns` values for each.
Tensor empty_with_columns(const TensorView& x, std::int64_t columns, DType dtype);

}  // namespace linfuse::binding
