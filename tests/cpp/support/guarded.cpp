#include "support/guarded.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iterator>

#include "core/dtype.h"

namespace linfuse::test {
namespace {

/// Repeated, it is a bad id, and in every floating-point type a NaN that arithmetic would change.
constexpr std::uint16_t kPoison = 0x7FA5;
constexpr std::int64_t kGuardElements = 2048;
constexpr std::size_t kScratchGuardBytes = 4096 + 16;
constexpr std::int64_t kWorthThreads = 1 << 16;

}  // namespace

GuardedMatrix::GuardedMatrix(Backend& backend, DType dtype, std::int64_t rows, std::int64_t columns,
                             Layout layout, bool bare)
    : backend_(&backend),
      dtype_(dtype),
      rows_(rows),
      columns_(columns),
      stride_(columns + layout.gap),
      first_element_((bare ? 0 : kGuardElements) + layout.offset) {
  // The rear guard spans a row, so that it sees any part of one row too many.
  const std::int64_t words =
      bare && rows > 0 ? word_of(rows - 1, columns) : word_of(rows + 1, kGuardElements);
  written_.assign(words, kPoison);
  memory_ = bare ? allocate(2 * words, backend.device()) : backend.take(2 * words);
}

std::int64_t GuardedMatrix::word_of(std::int64_t row, std::int64_t column) const {
  return (first_element_ + row * stride_ + column) * size_of(dtype_) / 2;
}

void GuardedMatrix::write(const Matrix& values, std::int64_t first_row) {
#pragma omp parallel for if (rows_ * columns_ > kWorthThreads)
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; ++column) {
      const float value = values[first_row + row][column];
      std::uint16_t* element = &written_[word_of(row, column)];
      if (std::isnan(value)) {
        std::fill_n(element, size_of(dtype_) / 2, kPoison);
      } else if (dtype_ == DType::kInt8) {
        reinterpret_cast<std::int8_t*>(element)[column % 2] = static_cast<std::int8_t>(value);
      } else if (dtype_ == DType::kFloat32) {
        std::memcpy(element, &value, sizeof(value));
      } else {
        store_float(element, dtype_, 0, value);
      }
    }
  }
  restore();
}

void GuardedMatrix::write(std::span<const std::int64_t> ids) {
  for (std::int64_t row = 0; row < rows_; ++row) {
    std::memcpy(&written_[word_of(row, 0)], &ids[row], size_of(dtype_));  // little-endian
  }
  restore();
}

void GuardedMatrix::restore() {
  backend_->upload(memory_.get(), written_.data(), 2 * written_.size());
}

TensorView GuardedMatrix::matrix() const {
  return {static_cast<std::uint16_t*>(memory_.get()) + word_of(0, 0),
          dtype_,
          backend_->device(),
          {rows_, columns_},
          {stride_, 1}};
}

TensorView GuardedMatrix::vector() const {
  return {matrix().data, dtype_, backend_->device(), {rows_ * columns_}, {rows_ > 1 ? stride_ : 1}};
}

GuardedMatrix::Image GuardedMatrix::download() const {
  Image image(written_.size());
  backend_->download(image.data(), memory_.get(), 2 * image.size());
  return image;
}

Matrix GuardedMatrix::values(const Image& image) const {
  Matrix matrix(rows_, columns_);
#pragma omp parallel for if (rows_ * columns_ > kWorthThreads)
  for (std::int64_t row = 0; row < rows_; ++row) {
    const std::uint16_t* source = &image[word_of(row, 0)];
    if (dtype_ == DType::kFloat32 && columns_ > 0) {
      std::memcpy(matrix[row], source, columns_ * sizeof(float));
      continue;
    }
    for (std::int64_t column = 0; column < columns_; ++column) {
      matrix[row][column] = load_float(source, dtype_, column);
    }
  }
  return matrix;
}

bool GuardedMatrix::same_words(const Image& image, std::int64_t begin, std::int64_t end) const {
  return std::equal(image.begin() + begin, image.begin() + end, written_.begin() + begin);
}

bool GuardedMatrix::guards_intact(const Image& image) const {
  std::int64_t begin = 0;
  for (std::int64_t row = 0; row < rows_; ++row) {
    if (!same_words(image, begin, word_of(row, 0))) return false;
    begin = word_of(row, columns_);
  }
  return same_words(image, begin, std::ssize(image));
}

bool GuardedMatrix::row_untouched(const Image& image, std::int64_t row) const {
  return same_words(image, word_of(row, 0), word_of(row, columns_));
}

GuardedScratch::GuardedScratch(Backend& backend, std::size_t bytes, int garbage)
    : backend_(&backend),
      bytes_(bytes),
      garbage_(garbage),
      memory_(backend.take(bytes + 2 * kScratchGuardBytes)) {
  backend.fill(memory_.get(), garbage, bytes + 2 * kScratchGuardBytes);
}

Scratch GuardedScratch::get() const {
  return {static_cast<std::byte*>(memory_.get()) + kScratchGuardBytes, bytes_};
}

bool GuardedScratch::guards_intact() const {
  const auto intact_from = [&](std::size_t offset) {
    std::array<unsigned char, kScratchGuardBytes> guard{};
    backend_->download(guard.data(), static_cast<std::byte*>(memory_.get()) + offset, guard.size());
    return std::count(guard.begin(), guard.end(), garbage_) == std::ssize(guard);
  };
  return intact_from(0) && intact_from(kScratchGuardBytes + bytes_);
}

}  // namespace linfuse::test
