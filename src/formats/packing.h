// The steps of packing a weight, an element at a time. The host and the GPU run this same code, so
// both give the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/rows.h"
#include "core/strided.h"
#include "formats/grid.h"

namespace linfuse {

/// What the steps saw in one row. Threads only ever set a field, so they need no atomics.
struct RowFindings {
  bool bad_value = false;
  bool bad_scale = false;
  bool bad_zero = false;
  bool large_scale = false;  ///< at the format's `bfloat16_scale_limit`
  bool exceeds_float16 = false;
};

struct Packing {
  enum class Step : std::uint8_t {
    kFitGrids,    ///< a column is a group: writes `scales` and `zeros`, which are fp32
    kCheckGrids,  ///< a column is a group
    kCopyTable,   ///< a column is one of `out`: pads `source`, a table of scales or zeros
    kWriteCodes,  ///< a column is a run of `out`
  };

  Device device;
  Step step = Step::kFitGrids;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  Format format = Format::kDense;
  std::int64_t k = 0;
  std::int64_t group_size = 0;  ///< at least the padded row if that has one scale
  std::int64_t groups = 0;
  DType scale_dtype = DType::kFloat32;  ///< of the fitted scales
  bool rounds = false;                  ///< whether `source` has values, and not codes
  Words words = Words::kNone;
  Matrix source;
  Matrix scales;
  Matrix zeros;
  /// Negative for padding; null if the inputs are in order.
  const std::int32_t* input_at_place = nullptr;
  Rows out;
  RowFindings* findings = nullptr;

  template <Format kFormat>
  LINFUSE_SHARED void run(std::int64_t row, std::int64_t column) const {
    switch (step) {
      case Step::kFitGrids: return fit(row, column);
      case Step::kCheckGrids: return check(row, column);
      case Step::kCopyTable:
        return out.store(row, column, column < groups ? source.real(row, column) : 0.0F);
      case Step::kWriteCodes: return write_run<kFormat>(row, column);
    }
  }

 private:
  LINFUSE_SHARED void fit(std::int64_t row, std::int64_t group) const {
    const std::int64_t end = (group + 1) * group_size < k ? (group + 1) * group_size : k;
    float low = 0.0F;
    float high = 0.0F;
    bool finite = true;
    for (std::int64_t first = group * group_size; first < end; first += kBlockInputs) {
      float values[kBlockInputs] = {};
      read_in_order(row, first, end - first < kBlockInputs ? end - first : kBlockInputs, values);
      for (const float value : values) {
        finite &= std::isfinite(value);
        low = value < low ? value : low;
        high = value > high ? value : high;
      }
    }
    if (!finite) findings[row].bad_value = true;
    const Grid grid = fit_grid(low, high, format, zeros.present(), scale_dtype);
    scales.at<float>(row, group) = grid.scale;
    if (zeros.present()) zeros.at<float>(row, group) = grid.zero;
    note_size(row, grid.scale);
  }

  LINFUSE_SHARED void check(std::int64_t row, std::int64_t group) const {
    const Grid grid = grid_of(row, group);
    if (!std::isfinite(grid.scale)) findings[row].bad_scale = true;
    if (!is_zero_point(format, grid.zero)) findings[row].bad_zero = true;
    note_size(row, grid.scale);
  }

  LINFUSE_SHARED void note_size(std::int64_t row, float scale) const {
    if (std::fabs(scale) >= info_of(format).bfloat16_scale_limit) findings[row].large_scale = true;
  }

  [[nodiscard]] LINFUSE_SHARED Grid grid_of(std::int64_t row, std::int64_t group) const {
    if (group >= groups) return {0.0F, 0.0F};
    return {scales.real(row, group), zeros.present() ? zeros.real(row, group) : 0.0F};
  }

  /// The choice of type is made outside the loop, so that the host vectorises it.
  LINFUSE_SHARED void read_in_order(std::int64_t row, std::int64_t first, std::int64_t count,
                                    float* values) const {
    if (source.dtype() == DType::kBFloat16) {
      for (int i = 0; i < count; ++i) {
        values[i] = bfloat16_to_float(source.at<std::uint16_t>(row, first + i));
      }
    } else if (source.dtype() == DType::kInt8) {
      for (int i = 0; i < count; ++i) values[i] = source.at<std::int8_t>(row, first + i);
    } else {
      for (int i = 0; i < count; ++i) values[i] = source.real(row, first + i);
    }
  }

  template <int kBits>
  [[nodiscard]] LINFUSE_SHARED float read(std::int64_t row, std::int64_t input) const {
    constexpr unsigned kFields = 32 / kBits;
    const auto field = [](std::uint32_t word, std::uint64_t index) {
      const auto stored = static_cast<int>(word >> (index * kBits) & ((1U << kBits) - 1));
      return static_cast<float>(stored - (1 << (kBits - 1)));
    };
    using Word = std::uint32_t;
    switch (words) {
      case Words::kNone: break;
      case Words::kCompressedTensors:
        return field(source.at<Word>(row, input / kFields), input % kFields);
      case Words::kGptq: return field(source.at<Word>(input / kFields, row), input % kFields);
      case Words::kAwq:
        return field(source.at<Word>(input, row / kFields),
                     row % 2 * (kFields / 2) + row % kFields / 2);
    }
    return source.real(row, input);
  }

  /// Leaves those of padding as they are.
  template <Format kFormat, int kPlaces>
  LINFUSE_SHARED void read_codes(std::int64_t row, std::int64_t first, const Grid& grid,
                                 float (&codes)[kPlaces]) const {
    constexpr FormatInfo kInfo = info_of(kFormat);
    if (input_at_place == nullptr && words == Words::kNone && first + kPlaces <= k) {
      read_in_order(row, first, kPlaces, codes);
      if (rounds) {
        for (float& code : codes) code = kInfo.nearest_code(code / grid.scale, grid.zero);
      }
    } else {
      for (int place = 0; place < kPlaces; ++place) {
        const std::int64_t input =
            input_at_place != nullptr ? input_at_place[first + place] : first + place;
        if (input < 0 || input >= k) continue;
        const float value = read<kInfo.bits>(row, input);
        codes[place] = rounds ? kInfo.nearest_code(value / grid.scale, grid.zero) : value;
      }
    }
  }

  template <Format kFormat>
  LINFUSE_SHARED void write_run(std::int64_t row, std::int64_t run) const {
    constexpr FormatInfo kInfo = info_of(kFormat);
    constexpr int kPlaces = kRunBytes * 8 / kInfo.bits;
    constexpr float kLargestFloat16 = 65504;
    const std::int64_t first = run * kPlaces;
    const Grid grid = grid_of(row, first / group_size);
    float codes[kPlaces] = {};
    read_codes<kFormat>(row, first, grid, codes);
    int invalid = 0;
    int too_large = 0;
    for (float& code : codes) {
      const bool is_code = kInfo.codes().lowest <= code && code <= kInfo.codes().highest;
      invalid += is_code ? 0 : 1;
      code = is_code ? code : 0.0F;
      too_large += std::fabs((code - grid.zero) * grid.scale) > kLargestFloat16 ? 1 : 0;
    }
    struct alignas(kRunBytes) Run {
      std::byte bytes[kRunBytes];
    } packed{};
    for (int place = 0; place < kPlaces; ++place) {
      store_code<kFormat>(packed.bytes, place, codes[place]);
    }
    reinterpret_cast<Run*>(out.row(row))[run] = packed;
    if (invalid > 0) findings[row].bad_value = true;
    if (too_large > 0) findings[row].exceeds_float16 = true;
  }
};

/// Gives a packed weight's codes back, one to a byte and in the order of the inputs.
struct Unpacking {
  Device device;
  Format format = Format::kDense;
  std::int64_t rows = 0;
  std::int64_t k = 0;
  Rows packed;
  const std::int32_t* places = nullptr;
  Rows out;

  LINFUSE_SHARED void run(std::int64_t row, std::int64_t input) const {
    out.row(row)[input] =
        load_callers_code(packed.row(row), format, places != nullptr ? places[input] : input);
  }
};

}  // namespace linfuse
