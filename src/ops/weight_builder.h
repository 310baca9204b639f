// Giving a Weight its arrays. They are written on the host for every device, so all get the same.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/device.h"
#include "core/rows.h"
#include "linfuse/weight.h"

namespace linfuse {

/// A value for each row and group, on the host.
struct GroupTable {
  GroupTable(std::int64_t rows, std::int64_t groups) : groups(groups), values(rows * groups) {}

  float& at(std::int64_t row, std::int64_t group) { return values[row * groups + group]; }
  [[nodiscard]] float at(std::int64_t row, std::int64_t group) const {
    return values[row * groups + group];
  }

  std::int64_t groups;
  std::vector<float> values;
};

/// Where each input's code lies in a row, if not at the input's own index.
struct Places {
  std::vector<std::int32_t> of_input;
  std::int64_t count = 0;
};

class WeightBuilder {
 public:
  /// It is called for each row, on any thread, and must not throw.
  using VisitRow = std::function<void(std::int64_t row, std::span<float> values)>;

  /// `source` is [N, K].
  WeightBuilder(const TensorView& source, const PackOptions& options);

  /// Shares the source if kernels can read it where it lies.
  void add_dense();
  /// `to_codes` turns a row of the source into codes, in place. By then, the tables have that row.
  void add_codes(const VisitRow& to_codes, const GroupTable& scales, const GroupTable& zeros,
                 const Places& places = {});
  /// Those of groups are stored in `dtype`, which must hold them exactly, or in fp32.
  void add_scales(const GroupTable& scales, DType dtype);
  void add_zeros(const GroupTable& zeros);
  void add_places(const Places& places);

  Weight finish();

 private:
  TensorView add(DType dtype, std::initializer_list<std::int64_t> sizes,
                 const std::function<void(void*)>& fill);
  TensorView add(const GroupTable& table, DType group_dtype);
  void for_each_row(const VisitRow& visit) const;

  const TensorView& source_;
  const PackOptions& options_;
  Device device_;
  Weight weight_;
  std::size_t buffer_count_ = 0;
  std::atomic<bool> fits_float16_ = true;
};

}  // namespace linfuse
