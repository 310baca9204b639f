// Refusing arguments: every message names the operation, the argument, what came and what should.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "linfuse/error.h"
#include "linfuse/tensor.h"

namespace linfuse {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// "[2, 3]"
std::string list_text(std::span<const std::int64_t> values);
std::string shape_text(const TensorView& tensor);

/// The checks of one public operation.
class Check {
 public:
  constexpr explicit Check(std::string_view operation) : operation_(operation) {}

  [[nodiscard]] std::string_view operation() const { return operation_; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw InvalidArgument(concat(operation_, ": ", parts...));
  }

  void range(std::string_view name, std::int64_t value, std::int64_t low, std::int64_t high) const;
  void axes(std::string_view name, const TensorView& tensor, int expected) const;
  void shape(std::string_view name, const TensorView& tensor,
             std::initializer_list<std::int64_t> expected) const;
  void floating(std::string_view name, DType dtype) const;
  void dtype(std::string_view name, DType dtype, DType expected) const;
  void device(std::string_view name, Device device, Device expected) const;
  void row_major(std::string_view name, const TensorView& tensor) const;

 private:
  std::string_view operation_;
};

}  // namespace linfuse
