#include "core/check.h"

#include <algorithm>
#include <span>

#include "core/dtype.h"

namespace linfuse {
namespace {

std::span<const std::int64_t> sizes_of(const TensorView& tensor) {
  return std::span(tensor.sizes).first(tensor.axes);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return stream << "float32";
    case DType::kFloat16: return stream << "float16";
    case DType::kBFloat16: return stream << "bfloat16";
    case DType::kInt8: return stream << "int8";
    case DType::kInt32: return stream << "int32";
    case DType::kInt64: return stream << "int64";
    case DType::kFloat8E4M3: return stream << "float8_e4m3fn";
    case DType::kFloat8E5M2: return stream << "float8_e5m2";
  }
  return stream << "dtype " << static_cast<int>(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.type == DeviceType::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

std::string list_text(std::span<const std::int64_t> values) {
  std::string text = "[";
  for (const std::int64_t value : values) text += concat(text.size() > 1 ? ", " : "", value);
  return text + "]";
}

std::string shape_text(const TensorView& tensor) { return list_text(sizes_of(tensor)); }

void Check::range(std::string_view name, std::int64_t value, std::int64_t low,
                  std::int64_t high) const {
  if (value < low || value > high) fail(name, " is ", value, ", expected ", low, " to ", high);
}

void Check::axes(std::string_view name, const TensorView& tensor, int expected) const {
  if (tensor.axes != expected) {
    fail(name, " has shape ", shape_text(tensor), ", expected ", expected, " axes");
  }
}

void Check::shape(std::string_view name, const TensorView& tensor,
                  std::initializer_list<std::int64_t> expected) const {
  if (!std::ranges::equal(sizes_of(tensor), expected)) {
    fail(name, " has shape ", shape_text(tensor), ", expected ", list_text(expected));
  }
}

void Check::floating(std::string_view name, DType dtype) const {
  if (!is_floating(dtype)) fail(name, " is ", dtype, ", expected float32, float16 or bfloat16");
}

void Check::dtype(std::string_view name, DType dtype, DType expected) const {
  if (dtype != expected) fail(name, " is ", dtype, ", expected ", expected);
}

void Check::device(std::string_view name, Device device, Device expected) const {
  if (device != expected) fail(name, " is on ", device, ", expected ", expected);
}

void Check::row_major(std::string_view name, const TensorView& tensor) const {
  if (!is_row_major(tensor)) {
    fail(name, " has shape ", shape_text(tensor), " with strides ",
         list_text(std::span(tensor.strides).first(tensor.axes)),
         ", expected contiguous rows at one stride from each other");
  }
}

}  // namespace linfuse
