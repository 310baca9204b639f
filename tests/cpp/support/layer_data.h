// The numbers of a case, on the host, already rounded to the types in which they will be stored.
#pragma once

#include <cstdint>
#include <vector>

#include "support/case.h"

namespace linfuse::test {

struct Matrix {
  Matrix() = default;
  Matrix(std::int64_t rows, std::int64_t columns)
      : rows(rows), columns(columns), values(rows * columns) {}

  float* operator[](std::int64_t row) { return values.data() + row * columns; }
  const float* operator[](std::int64_t row) const { return values.data() + row * columns; }
  [[nodiscard]] TensorView view() const {
    return {values.data(), DType::kFloat32, Device{}, {rows, columns}};
  }

  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<float> values;
};

struct SliceData {
  Matrix a;  ///< [rank, K]; no rows if the slice is skipped
  Matrix b;  ///< [width, rank]
  float scale = 1.0F;
  Matrix gain;  ///< [1, width], or no rows
  Matrix bias;  ///< likewise
};

/// One entry per slice, or none for an empty slot.
using AdapterSlices = std::vector<SliceData>;

/// What comes before the layer's own x.
struct NormInputs {
  Matrix x;
  Matrix residual;
  Matrix sum;
  Matrix weight;  ///< [1, K]
  float eps = 0;
};

struct LayerData {
  explicit LayerData(const Case& c);

  NormInputs norm;
  Matrix x;
  Matrix weight;                     ///< dense values or codes
  Matrix scales;                     ///< [N, groups], for codes
  Matrix zeros;                      ///< [N, groups], for codes with zero points
  Matrix global_divisors;            ///< [N, 1], for NVFP4, whose `scales` are still to be divided
  std::vector<std::int32_t> groups;  ///< of each input, for codes
  std::optional<float> input_scale;
  Matrix bias;      ///< [1, N]
  Matrix residual;  ///< also the y of `add_lora`
  std::vector<AdapterSlices> slots;
  std::vector<std::int64_t> ids;
};

/// A case's codes as `pack_quantized` takes them.
std::vector<std::uint8_t> code_bytes(const Case& c, const LayerData& data);
Weight pack_codes(const Case& c, const LayerData& data, PackOptions options);
/// With a first axis for the `experts`, unless there are none.
Weight pack_codes(const Case& c, const LayerData& data, std::int64_t experts, PackOptions options);

float round_to(DType dtype, float value);
AdapterSlices draw_adapter(const Case& c, const std::vector<int>& slice_ranks, std::uint64_t seed);
std::vector<std::int64_t> draw_ids(const Case& c);

}  // namespace linfuse::test
