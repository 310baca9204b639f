// Device memory with poison around it: reading the poison gives NaN, and writing it is noticed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "support/backend.h"
#include "support/layer_data.h"

namespace linfuse::test {

/// A matrix with poison before, after and between its rows. It starts as poison itself.
/// Its memory is words of 16 bits, so int8 needs an even stride and offset.
class GuardedMatrix {
 public:
  /// The whole allocation, guards included.
  using Image = std::vector<std::uint16_t>;

  GuardedMatrix(Backend& backend, DType dtype, std::int64_t rows, std::int64_t columns,
                Layout layout, bool bare = false);

  /// Stores the rows of `values` from `first_row` on. Its NaNs become poison.
  void write(const Matrix& values, std::int64_t first_row = 0);
  void write(std::span<const std::int64_t> ids);
  /// Puts back what was last written, and the poison.
  void restore();

  [[nodiscard]] TensorView matrix() const;
  /// A single row or column, with one axis.
  [[nodiscard]] TensorView vector() const;
  [[nodiscard]] Image download() const;
  [[nodiscard]] Matrix values(const Image& image) const;
  [[nodiscard]] bool guards_intact(const Image& image) const;
  [[nodiscard]] bool row_untouched(const Image& image, std::int64_t row) const;

 private:
  [[nodiscard]] std::int64_t word_of(std::int64_t row, std::int64_t column) const;
  [[nodiscard]] bool same_words(const Image& image, std::int64_t begin, std::int64_t end) const;

  Backend* backend_;
  DType dtype_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t stride_;
  std::int64_t first_element_;
  Image written_;
  Buffer memory_;
};

/// Exactly the scratch that a plan asks for, as poorly aligned as the API allows.
class GuardedScratch {
 public:
  GuardedScratch(Backend& backend, std::size_t bytes, int garbage = 0xFF);

  [[nodiscard]] Scratch get() const;
  [[nodiscard]] bool guards_intact() const;

 private:
  Backend* backend_;
  std::size_t bytes_;
  int garbage_;
  Buffer memory_;
};

}  // namespace linfuse::test
