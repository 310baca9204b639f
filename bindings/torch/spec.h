// Integers that reach an op as one string. PyTorch takes as long to pass on a string as one `int`,
// and three times as long for an `int[]`.
#pragma once

#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "linfuse/error.h"

namespace linfuse::binding {

class Spec {
 public:
  /// Takes over a boxed string in which a space follows each integer. Older PyTorch headers would
  /// leak it.
  explicit Spec(StringHandle boxed) {
    const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(boxed,
                                                                              torch_delete_string);
    const char* text = nullptr;
    std::size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(boxed, &text));
    TORCH_ERROR_CODE_CHECK(torch_string_length(boxed, &length));
    const char* const end = text + length;
    for (const char* next = text; next != end;) {
      std::int64_t value = 0;
      const auto [stop, error] = std::from_chars(next, end, value);
      if (error != std::errc() || stop == end || *stop != ' ' || count_ == values_.size()) {
        throw InvalidArgument("linfuse: spec is '" + std::string(text, length) +
                              "', expected a few integers with a space after each");
      }
      values_[count_++] = value;
      next = stop + 1;
    }
  }

  [[nodiscard]] bool empty() const { return taken_ == count_; }

  /// The next `count` integers.
  std::span<const std::int64_t> take(std::size_t count) {
    if (count > count_ - taken_) {
      throw InvalidArgument("linfuse: spec has " + std::to_string(count_) +
                            " integers, expected at least " + std::to_string(taken_ + count));
    }
    taken_ += count;
    return std::span(values_).subspan(taken_ - count, count);
  }

 private:
  std::array<std::int64_t, 21> values_{};
  std::size_t count_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace linfuse::binding
