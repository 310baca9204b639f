// Plain rows of fp32, fp16 or bf16. They are the caller's, so nothing past their end is read.
#if defined(LINFUSE_CPU_FORMATS_DENSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LINFUSE_CPU_FORMATS_DENSE_INL_H
#undef LINFUSE_CPU_FORMATS_DENSE_INL_H
#else
#define LINFUSE_CPU_FORMATS_DENSE_INL_H
#endif

#include <cstdint>

#include "core/problem.h"
#include "cpu/vectors-inl.h"
#include "formats/code_layout.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {

template <class Element>
class DenseRow {
 public:
  static constexpr int kInputsPerBlock = kBlockInputs;
  static constexpr int kInputsPerLine = kCacheLineBytes / sizeof(Element);

  static bool reads(const Problem& problem) {
    return problem.weight.format == Format::kDense && problem.x.dtype == kDTypeOf<Element>;
  }
  static constexpr std::int64_t positions(std::int64_t k) { return k; }
  static constexpr std::int64_t position_of(std::int64_t input) { return input; }

  DenseRow() = default;
  explicit DenseRow(const void* data) : data_(static_cast<const Element*>(data)) {}
  DenseRow(const WeightData& weight, std::int64_t row) : DenseRow(weight.row(row)) {}

  [[nodiscard]] HWY_INLINE Vec at(std::int64_t position) const { return load(data_ + position); }
  [[nodiscard]] HWY_INLINE Vec last(std::int64_t position, std::int64_t count) const {
    return load_first(data_ + position, count);
  }
  [[nodiscard]] const void* address(std::int64_t position) const { return data_ + position; }
  [[nodiscard]] float scale() const { return 1.0F; }

 private:
  const Element* data_ = nullptr;
};

}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
