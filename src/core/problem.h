// One validated call, as plain data that host and device code can both read.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "linfuse/linear.h"
#include "linfuse/moe.h"

namespace linfuse {

/// The only groups in which W8A8 quantises x.
inline constexpr int kInputGroup = 128;
/// Half of a checkpoint's block, so that a shard or a stack of them still has whole ones.
inline constexpr int kSharedScaleRows = 64;

/// W's rows, in the caller's order, spread over one or more matrices.
struct WeightData {
  struct Part {
    const std::byte* data = nullptr;
    std::int64_t stride_bytes = 0;
    std::int64_t end_row = 0;

    bool operator==(const Part&) const = default;
  };

  Format format = Format::kDense;
  int part_count = 0;  ///< 0 in `add_lora`, which has no base product
  Part parts[WeightView::kMaxParts] = {};
  /// A vector with a value for each row of W, or [N, table_columns(...)]; null data if absent.
  /// Scales of a byte pass for int8.
  Rows scales;
  Rows zeros;          ///< likewise
  int group_size = 0;  ///< 0 if a row has one scale
  bool quantizes_inputs = false;
  bool has_block_scales = false;  ///< as in `Seal::Facts`
  float input_scale = 0.0F;       ///< 0 if each token has its own
  /// The caller's 8-bit matrix, as `matmul` has it: in order, with no bias on its codes, and with a
  /// column of scales or none. Only the stream and wgmma kernels read it.
  bool borrowed = false;
  bool fast_accum = false;  ///< whether fp8's sums may stay in the tensor cores
  bool unsettled = false;   ///< whether a launch in flight may be writing the codes or their scales
  bool exceeds_float16 = false;  ///< whether some element of W may
  /// Where each input's code lies among the `place_count` of a row; null if they are in order.
  const std::int32_t* places = nullptr;
  std::int64_t place_count = 0;
  /// NVFP4's multiplier and divisor of each row's scales; otherwise null.
  const float* global_scales = nullptr;

  [[nodiscard]] LINFUSE_SHARED bool grouped() const { return group_size > 0; }
  [[nodiscard]] bool is_int8_by_row() const { return format == Format::kInt8 && !grouped(); }
  /// Whether it is linfuse's memory, which a kernel may read before its predecessor ends.
  [[nodiscard]] LINFUSE_SHARED bool owned() const { return format != Format::kDense && !unsettled; }
  /// How many of a token's `k` inputs share a scale in W8A8.
  [[nodiscard]] LINFUSE_SHARED std::int64_t input_span(std::int64_t k) const {
    return grouped() ? group_size : k;
  }
  /// The length of the base product's sums, for `k` inputs.
  [[nodiscard]] std::int64_t depth(std::int64_t k) const {
    return places != nullptr ? place_count : k;
  }

  [[nodiscard]] LINFUSE_SHARED float with_global_scale(std::int64_t index, float scale) const {
    if (global_scales == nullptr) return scale;
    return scale * global_scales[2 * index] / global_scales[2 * index + 1];
  }

  /// Of a row with one scale.
  [[nodiscard]] LINFUSE_SHARED float zero(std::int64_t index) const {
    return zeros.data != nullptr ? zeros.load(0, index) : 0.0F;
  }

  [[nodiscard]] LINFUSE_SHARED const std::byte* row(std::int64_t index) const {
    int part = 0;
    std::int64_t first_row = 0;
    while (index >= parts[part].end_row) first_row = parts[part++].end_row;
    return parts[part].data + (index - first_row) * parts[part].stride_bytes;
  }

  bool operator==(const WeightData&) const = default;
};

/// A pool and the id of each token. adapters/pool_table.h reads the table.
struct AdapterData {
  const void* table = nullptr;
  int slices = 0;  ///< 0 in a call without adapters
  int slots = 0;
  int max_rank = 0;
  Rows ids;  ///< one int32 or int64 per row
  /// The launch before the layer's first writes the table, so it may not be read ahead.
  bool staged = false;

  [[nodiscard]] LINFUSE_SHARED std::int64_t id(std::int64_t token) const {
    return load_index(ids.data, ids.dtype, token * ids.stride);
  }

  /// The table's slot for an id and one of its pool's `experts`. It is negative for no adapter, and
  /// past the table for an id that is past the pool.
  [[nodiscard]] LINFUSE_SHARED int slot(std::int64_t id, int expert, int experts) const {
    if (id < 0) return -1;
    return id < slots && id * experts < slots ? static_cast<int>(id) * experts + expert : slots;
  }

  bool operator==(const AdapterData&) const = default;
};

/// x as the tuned CUDA kernels' base product reads it. It comes with a borrowed weight, and they
/// make it for any other.
struct BaseInputs {
  Rows values;
  Rows scales;  ///< a column of fp32, or a row for each group; null data if absent

  bool operator==(const BaseInputs&) const = default;
};

/// An InputNorm. What is absent has null data.
struct NormData {
  Rows weight;  ///< one row
  Rows residual;
  Rows sum;  ///< there with `residual`, and may be that or x
  float eps = 0.0F;

  bool operator==(const NormData&) const = default;
};

/// `add_lora` is the problem with no weight whose residual is its output. It leaves the rows of
/// tokens without an adapter untouched.
struct Problem {
  Device device;
  std::int64_t tokens = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;  ///< rows of W; a gated output is half as wide
  Rows x;              ///< its dtype is also that of a dense weight and of the adapters
  WeightData weight;
  AdapterData adapters;
  Rows bias;  ///< one row; null data if absent
  Activation activation = Activation::kNone;
  Gate gate = Gate::kNone;
  Rows residual;  ///< null data if absent; may be `out` itself
  Rows out;
  BaseInputs base;
  NormData norm;
  bool batch_invariant = false;
  /// Plain unless it is an expert's layer. The stream kernel gets no such layer.
  Swiglu swiglu;

  /// Whether W would overflow if its groups' scales were applied in x's type.
  [[nodiscard]] bool scaled_weights_overflow() const {
    return weight.grouped() && weight.exceeds_float16 && x.dtype == DType::kFloat16;
  }
  /// Whether the result is x · Wᵀ.
  [[nodiscard]] bool fuses_nothing() const {
    return !has_adapters() && bias.data == nullptr && activation == Activation::kNone && !gated() &&
           residual.data == nullptr;
  }
  [[nodiscard]] bool is_bare_product() const {
    return weight.format == Format::kDense && fuses_nothing();
  }
  [[nodiscard]] bool empty() const { return tokens == 0 || (n == 0 && norm.sum.data == nullptr); }
  [[nodiscard]] bool has_norm() const { return norm.weight.data != nullptr; }
  [[nodiscard]] LINFUSE_SHARED bool has_base() const { return weight.part_count > 0; }
  /// With `>`, nvcc 13.0 restructures the wgmma loader's loops, and spills its registers.
  [[nodiscard]] LINFUSE_SHARED bool has_adapters() const { return adapters.slices != 0; }
  [[nodiscard]] LINFUSE_SHARED bool gated() const { return gate != Gate::kNone; }
  [[nodiscard]] LINFUSE_SHARED std::int64_t columns() const { return gated() ? n / 2 : n; }

  /// The row of W behind output `column`: `half` 0 is the activated one, 1 a gated layer's up.
  [[nodiscard]] LINFUSE_SHARED std::int64_t row_of(std::int64_t column, int half) const {
    return gate == Gate::kInterleaved ? 2 * column + half : column + half * (n / 2);
  }

  bool operator==(const Problem&) const = default;
};

/// The problem's norm alone, into its `out`.
struct Normalization {
  /// The rows of `out` are aligned to so many elements, and padded to as many.
  static constexpr std::int64_t kRowStep = 8;

  Problem problem;
};

}  // namespace linfuse
