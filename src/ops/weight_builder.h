// Giving a Weight its arrays. A source on the weight's own GPU is packed there, and any other on
// the host.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/device.h"
#include "formats/packing.h"
#include "linfuse/weight.h"

namespace linfuse {

/// Where each input's code lies in a row, if not at the input's own index. Each expert has its own.
struct Places {
  std::vector<std::int32_t> of_input;
  std::int64_t count = 0;
};

class WeightBuilder {
 public:
  /// `source` has the values or codes of a weight [rows, k], or of one for each expert.
  WeightBuilder(const TensorView& source, std::int64_t rows, std::int64_t k,
                const PackOptions& options);

  /// Shares the source if kernels can read it where it lies.
  void add_dense();
  /// For a source of values.
  void fit_grids();
  /// For a source of codes. The tables have the groups of every expert's rows, and `global_scales`
  /// a pair for each row if the format has them.
  void take_grids(const TensorView& scales, const std::optional<TensorView>& zeros,
                  std::vector<float> global_scales);
  /// After either of those.
  void add_codes(const Places& places = {});

  [[nodiscard]] std::optional<std::int64_t> first_row_with(bool RowFindings::*finding) const;
  [[nodiscard]] std::string row_name(std::int64_t row) const;
  Weight finish();

 private:
  void start_job(std::int64_t groups, DType scale_dtype);
  /// Gives each expert the global scale that its fitted scales need.
  void fit_global_scales();
  void use_global_scales(std::vector<float> pairs);
  /// Waits for the step, and updates the findings.
  void run(Packing job, Packing::Step step, std::int64_t columns);
  /// `sizes` are one expert's.
  TensorView add(DType dtype, std::initializer_list<std::int64_t> sizes,
                 const std::function<void(const TensorView&)>& fill);
  TensorView add_table(Packing::Step copy, DType group_dtype);
  TensorView add_from_host(const void* values, DType dtype,
                           std::initializer_list<std::int64_t> sizes);
  void* take_scratch(std::size_t bytes);
  /// `tensor`, or a copy of it on the device that does the work.
  TensorView within_reach(TensorView tensor);

  const TensorView& source_;
  const PackOptions& options_;
  std::int64_t expert_rows_;
  std::int64_t rows_;  ///< of all experts
  Device device_;
  Device worker_;
  Weight weight_;
  std::size_t buffer_count_ = 0;
  std::vector<Buffer> scratch_;
  Packing job_;
  bool has_zeros_ = false;
  std::vector<float> global_scales_;
  std::vector<RowFindings> findings_;
};

}  // namespace linfuse
