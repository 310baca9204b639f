// The steps of packing a weight, an element at a time. The host and the GPU run this same code, so
// both give the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/problem.h"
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
  bool own_scale = false;    ///< which the first of its kSharedScaleRows lacks
  bool exceeds_float16 = false;
  float largest_scale = 0.0F;
};

struct Packing {
  enum class Step : std::uint8_t {
    kFitGrids,      ///< a column is a group: writes `scales` and `zeros`, which are fp32
    kMeasureGrids,  ///< one column: finds the row's largest scale
    kRoundGrids,    ///< a column is a group: puts its scale under `global_scales`
    kCheckGrids,    ///< a column is a group
    kCopyScales,    ///< a column is one of `out`, which is padded
    kCopyZeros,     ///< likewise
    kWriteCodes,    ///< a column is a run of `out`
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
  Matrix source;                   ///< the first expert's
  std::int64_t expert_rows = 0;    ///< all the rows, if there are no experts
  std::int64_t expert_stride = 0;  ///< of `source`
  Matrix scales;
  Matrix zeros;
  Matrix global_scales;
  /// `place_count` for each expert. Negative for padding; null if the inputs are in order.
  const std::int32_t* input_at_place = nullptr;
  std::int64_t place_count = 0;
  Rows out;
  RowFindings* findings = nullptr;

  template <Format kFormat>
  LINFUSE_SHARED void run(std::int64_t row, std::int64_t column) const {
    switch (step) {
      case Step::kFitGrids: return fit(row, column);
      case Step::kMeasureGrids: return measure(row);
      case Step::kRoundGrids: {
        auto& scale = scales.at<float>(row, column);
        scale = round_to_e4m3_scale(scale, global_scales.at<float>(row, 1));
        return;
      }
      case Step::kCheckGrids: return check(row, column);
      case Step::kCopyScales: return copy_scale(row, column);
      case Step::kCopyZeros:
        return out.store(row, column, column < groups ? zeros.real(row, column) : 0.0F);
      case Step::kWriteCodes: return write_run<kFormat>(row, column);
    }
  }

 private:
  /// A row of one expert.
  struct SourceRow {
    Matrix matrix;
    std::int64_t row;
    const std::int32_t* input_at_place;
  };

  [[nodiscard]] LINFUSE_SHARED SourceRow source_row(std::int64_t row) const {
    if (row < expert_rows) return {source, row, input_at_place};
    const std::int64_t expert = row / expert_rows;
    return {source.moved_by(expert * expert_stride), row % expert_rows,
            input_at_place != nullptr ? input_at_place + expert * place_count : nullptr};
  }

  LINFUSE_SHARED void fit(std::int64_t row, std::int64_t group) const {
    const SourceRow from = source_row(row);
    const std::int64_t end = (group + 1) * group_size < k ? (group + 1) * group_size : k;
    float low = 0.0F;
    float high = 0.0F;
    bool finite = true;
    for (std::int64_t first = group * group_size; first < end; first += kBlockInputs) {
      float values[kBlockInputs] = {};
      read_in_order(from, first, end - first < kBlockInputs ? end - first : kBlockInputs, values);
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

  LINFUSE_SHARED void measure(std::int64_t row) const {
    float largest = 0.0F;
    for (std::int64_t group = 0; group < groups; ++group) {
      largest = fmaxf(largest, scales.at<float>(row, group));
    }
    findings[row].largest_scale = largest;
  }

  LINFUSE_SHARED void copy_scale(std::int64_t row, std::int64_t column) const {
    const float scale = column < groups ? scales.real(row, column) : 0.0F;
    const FormatInfo info = info_of(format);
    if (!info.has_byte_scales()) return out.store(row, column, scale);
    out.row(row)[column] = info.encode_scale(scale);
  }

  LINFUSE_SHARED void check(std::int64_t row, std::int64_t group) const {
    const Grid grid = grid_of(row, group);
    if (!std::isfinite(grid.scale) || !info_of(format).is_scale(scales.real(row, group))) {
      findings[row].bad_scale = true;
    }
    if (!is_zero_point(format, grid.zero)) findings[row].bad_zero = true;
    if (scales.real(row, group) != scales.real(row - row % kSharedScaleRows, group)) {
      findings[row].own_scale = true;
    }
    note_size(row, grid.scale);
  }

  LINFUSE_SHARED void note_size(std::int64_t row, float scale) const {
    if (std::fabs(scale) >= info_of(format).bfloat16_scale_limit) findings[row].large_scale = true;
  }

  [[nodiscard]] LINFUSE_SHARED Grid grid_of(std::int64_t row, std::int64_t group) const {
    if (group >= groups) return {0.0F, 0.0F};
    float scale = scales.real(row, group);
    if (global_scales.present()) {
      scale = scale * global_scales.at<float>(row, 0) / global_scales.at<float>(row, 1);
    }
    return {scale, zeros.present() ? zeros.real(row, group) : 0.0F};
  }

  /// The choice of type is made outside the loop, so that the host vectorises it.
  LINFUSE_SHARED static void read_in_order(const SourceRow& from, std::int64_t first,
                                           std::int64_t count, float* values) {
    const auto& [matrix, row, order] = from;
    if (matrix.dtype() == DType::kBFloat16) {
      for (int i = 0; i < count; ++i) {
        values[i] = bfloat16_to_float(matrix.at<std::uint16_t>(row, first + i));
      }
    } else if (matrix.dtype() == DType::kInt8) {
      for (int i = 0; i < count; ++i) values[i] = matrix.at<std::int8_t>(row, first + i);
    } else {
      for (int i = 0; i < count; ++i) values[i] = matrix.real(row, first + i);
    }
  }

  template <int kBits>
  [[nodiscard]] LINFUSE_SHARED float read(const SourceRow& from, std::int64_t input) const {
    constexpr unsigned kFields = 32 / kBits;
    const auto field = [](std::uint32_t word, std::uint64_t index) {
      const auto stored = static_cast<int>(word >> (index * kBits) & ((1U << kBits) - 1));
      return static_cast<float>(stored - (1 << (kBits - 1)));
    };
    using Word = std::uint32_t;
    const auto& [matrix, row, order] = from;
    switch (words) {
      case Words::kNone: break;
      case Words::kCompressedTensors:
        return field(matrix.at<Word>(row, input / kFields), input % kFields);
      case Words::kGptq: return field(matrix.at<Word>(input / kFields, row), input % kFields);
      case Words::kAwq:
        return field(matrix.at<Word>(input, row / kFields),
                     row % 2 * (kFields / 2) + row % kFields / 2);
      case Words::kLowFirst:
      case Words::kHighFirst: {
        const bool is_high = (input % 2 == 1) == (words == Words::kLowFirst);
        return static_cast<float>(matrix.at<std::uint8_t>(row, input / 2) >> (is_high ? 4 : 0) &
                                  15);
      }
    }
    return matrix.real(row, input);
  }

  /// Of one group, or a part of it. Leaves those of padding as they are.
  template <Format kFormat, int kPlaces>
  LINFUSE_SHARED void read_codes(const SourceRow& from, std::int64_t first, const Grid& grid,
                                 float* codes) const {
    constexpr FormatInfo kInfo = info_of(kFormat);
    const auto code_of = [&](float given) {
      if (rounds) return kInfo.nearest_code(given / grid.scale, grid.zero);
      if (!kInfo.has_codebook()) return given;
      return given >= 0 && given < 16 ? kInfo.decode(static_cast<int>(given)) : NAN;
    };
    if (from.input_at_place == nullptr && words == Words::kNone && first + kPlaces <= k) {
      read_in_order(from, first, kPlaces, codes);
      for (int place = 0; place < kPlaces; ++place) codes[place] = code_of(codes[place]);
    } else {
      for (int place = 0; place < kPlaces; ++place) {
        const std::int64_t input =
            from.input_at_place != nullptr ? from.input_at_place[first + place] : first + place;
        if (input >= 0 && input < k) codes[place] = code_of(read<kInfo.bits>(from, input));
      }
    }
  }

  template <Format kFormat>
  LINFUSE_SHARED void write_run(std::int64_t row, std::int64_t run) const {
    constexpr FormatInfo kInfo = info_of(kFormat);
    constexpr int kPlaces = kRunBytes * 8 / kInfo.bits;
    constexpr float kLargestFloat16 = 65504;
    constexpr int kSpan = kInfo.has_byte_scales() ? kInfo.group_size : kPlaces;
    const SourceRow from = source_row(row);
    float codes[kPlaces] = {};
    int invalid = 0;
    int too_large = 0;
    for (int start = 0; start < kPlaces; start += kSpan) {
      const std::int64_t first = run * kPlaces + start;
      const Grid grid = grid_of(row, first / group_size);
      read_codes<kFormat, kSpan>(from, first, grid, codes + start);
      for (int place = start; place < start + kSpan; ++place) {
        float& code = codes[place];
        const bool is_code = kInfo.codes().lowest <= code && code <= kInfo.codes().highest;
        invalid += is_code ? 0 : 1;
        code = is_code ? code : 0.0F;
        too_large += std::fabs((code - grid.zero) * grid.scale) > kLargestFloat16 ? 1 : 0;
      }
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
