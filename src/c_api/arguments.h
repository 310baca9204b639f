// Reading the C API's arguments as those of the C++ one.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>
#include <sstream>
#include <string_view>

#include "linfuse/c_api.h"
#include "linfuse/error.h"
#include "linfuse/memory.h"
#include "linfuse/tensor.h"

namespace linfuse::c_api {

class Arguments {
 public:
  explicit Arguments(std::string_view operation) : operation_(operation) {}

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream text;
    ((text << operation_ << ": ") << ... << parts);
    throw InvalidArgument(text.str());
  }

  void range(std::string_view name, std::int64_t value, std::int64_t low, std::int64_t high) const {
    if (value < low || value > high) fail(name, " is ", value, ", expected ", low, " to ", high);
  }

  template <class T>
  T& required(std::string_view name, T* pointer) const {
    if (pointer == nullptr) fail(name, " is NULL, expected a pointer");
    return *pointer;
  }

  /// A struct from an earlier header has `least` bytes or more, and zeros for the rest. One from a
  /// later header is accepted if it leaves all that is new at zero.
  template <class T>
  T sized(std::string_view name, const T* pointer, std::size_t least = sizeof(T)) const {
    std::size_t size = 0;
    std::memcpy(&size, &required(name, pointer), sizeof(size));
    check_size(name, pointer, size, least, sizeof(T));
    T whole{};
    std::memcpy(&whole, pointer, std::min(size, sizeof(T)));
    return whole;
  }

  /// Checked before it is narrowed, which could make it valid.
  template <class Enum>
  [[nodiscard]] Enum choice(std::string_view name, std::int32_t value, Enum last) const {
    range(name, value, 0, static_cast<int>(last));
    return static_cast<Enum>(value);
  }

  [[nodiscard]] DType to_dtype(std::string_view name, DLDataType type) const;
  [[nodiscard]] Device to_device(std::string_view name, const DLDevice& device) const;
  [[nodiscard]] TensorView view(std::string_view name, const DLTensor* tensor) const;
  [[nodiscard]] std::optional<TensorView> optional_view(std::string_view name,
                                                        const DLTensor* tensor) const;
  [[nodiscard]] Allocator allocator(const linfuse_allocator* pointer) const;

 private:
  void check_size(std::string_view name, const void* data, std::size_t size, std::size_t least,
                  std::size_t known) const;

  std::string_view operation_;
};

}  // namespace linfuse::c_api
