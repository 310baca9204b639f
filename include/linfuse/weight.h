// The weight matrix W [N, K] of a layer, or those of its experts, [E, N, K].
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "linfuse/memory.h"
#include "linfuse/tensor.h"

namespace linfuse {

inline constexpr int kMaxExperts = 4096;

enum class Format : std::uint8_t {
  kDense,
  kInt8,
  kInt4,
  kFp8,    ///< e4m3
  kMxfp4,  ///< e2m1, with a power of two for each 32 inputs
  kNvfp4,  ///< e2m1, with an e4m3 scale for each 16 inputs, and a global scale
  kNf4,    ///< bitsandbytes' 16 quantiles of the normal distribution
};

/// W8A8: the base product multiplies x quantised to the weight's own format. Adapters read x
/// itself.
struct ActivationQuantization {
  Format format = Format::kInt8;
  /// Without it, each token, or each of its groups, gets the scale that spans its values.
  std::optional<float> scale;
};

/// Where the two halves of a gated layer, act(gate) * up, lie among W's rows.
enum class Gate : std::uint8_t {
  kNone,
  kStacked,      ///< all gate rows, then all up rows
  kInterleaved,  ///< gate, up, gate, up ...
};

struct WeightView;

/// Says that a quantised weight's arrays hold what `pack` wrote, which kernels count on and can't
/// check. It holds for the arrays that the view had when it was made, and a view without one is
/// refused. Only a binding that keeps those arrays itself has reason to make one.
class Seal {
 public:
  struct Facts {
    bool fits_float16 = false;  ///< whether every element of W does
    /// Whether it is one matrix of W8A8 in groups, in which every 64 rows share their scales.
    bool has_block_scales = false;
    bool settled = false;  ///< whether no launch that is still in flight can write the arrays
  };

  Seal() = default;
  LINFUSE_API Seal(const WeightView& weight, Facts facts);

  /// Nothing if `weight` has other arrays now.
  [[nodiscard]] LINFUSE_API std::optional<Facts> facts(const WeightView& weight) const;

 private:
  struct Array {
    const void* data = nullptr;
    DType dtype = DType::kInt8;

    bool operator==(const Array&) const = default;
  };
  using Arrays = std::array<Array, 5>;

  static Arrays arrays_of(const WeightView& weight);

  Arrays arrays_;
  std::optional<Facts> facts_;
};

/// A weight that something else keeps alive: the caller's plain matrices, or a `Weight`.
struct WeightView {
  static constexpr int kMaxParts = 8;

  /// Plain [n, K] matrices, read in place as if they were stacked.
  LINFUSE_API static WeightView dense(std::span<const TensorView> parts, Gate gate = Gate::kNone);
  /// [N, K], or [E, N, K] for `moe`.
  LINFUSE_API static WeightView dense(const TensorView& matrix, Gate gate = Gate::kNone);

  /// N
  [[nodiscard]] LINFUSE_API std::int64_t rows() const;
  /// E, which is then the first axis of every array. Nothing for a single matrix.
  [[nodiscard]] LINFUSE_API std::optional<std::int64_t> experts() const;
  [[nodiscard]] LINFUSE_API WeightView expert(std::int64_t index) const;

  Format format = Format::kDense;
  Gate gate = Gate::kNone;
  std::int64_t k = 0;
  int part_count = 0;
  /// A quantised weight has one part: its codes, in a private layout that may change.
  std::array<TensorView, kMaxParts> parts;
  std::optional<TensorView> scales;
  std::optional<TensorView> zeros;
  std::int64_t group_size = 0;
  /// For a weight packed with `g_idx`: where each input's code lies. Over `group_size`, its group.
  std::optional<TensorView> places;
  std::optional<ActivationQuantization> activations;
  Seal seal;
  /// NVFP4's: what multiplies each row's scales, and what then divides them. fp32 [N, 2].
  std::optional<TensorView> global_scales;
};

/// How a checkpoint packs its codes. Integers go into int32 words, from the low bits up: with
/// p = 32 / bits to a word, each is stored plus 2^(bits - 1). The 4-bit floats go two to a byte.
enum class Words : std::uint8_t {
  kNone,               ///< [N, K], a code to a byte
  kCompressedTensors,  ///< [N, K / p]
  kGptq,               ///< [K / p, N]
  kAwq,                ///< [K, N / p], with a word's even rows before its odd ones
  kLowFirst,           ///< [N, K / 2], the even input in the low half, as in MXFP4 and NVFP4 files
  kHighFirst,          ///< [N, K / 2], the even input in the high half, as bitsandbytes has it
};

struct PackOptions {
  Format format = Format::kDense;
  Gate gate = Gate::kNone;
  /// The inputs that share a scale: a multiple of 32, or 0 for a whole row. The last may be fewer.
  /// For the 4-bit floats, 0 is the format's own size, and only NF4 takes another.
  std::int64_t group_size = 0;
  /// For `pack`, and the integer formats.
  bool zero_point = false;
  /// For `pack_quantized`: the group of each input, as int32 or int64 [K] or [E, K].
  std::optional<TensorView> g_idx;
  /// For int8 and fp8 with one scale a row and no zero points, and for fp8 in groups of 128.
  std::optional<ActivationQuantization> activations;
  /// Where the result lives; by default, with the source.
  std::optional<Device> device;
  Stream stream = nullptr;
  /// For the weight, and for a GPU's working memory while it packs.
  Allocator allocator = allocate;
  /// For `pack_quantized`.
  Words words = Words::kNone;
  /// K, if the last words are not full. 0 takes it from the codes.
  std::int64_t k = 0;
  /// For `pack_quantized` and NVFP4, whose scales are scales * global_scale / global_divisor.
  /// ModelOpt stores the first, and compressed-tensors the second. Each is [N] or [E, N].
  std::optional<TensorView> global_scale;
  std::optional<TensorView> global_divisor;
};

/// An immutable packed weight. Copies share their memory.
class Weight {
 public:
  [[nodiscard]] const WeightView& view() const { return view_; }
  /// The memory that it owns. A dense weight that shares the caller's matrix owns none.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  friend class WeightBuilder;
  Weight() = default;

  WeightView view_;
  std::array<Buffer, 5> buffers_;
  std::size_t bytes_ = 0;
};

/// Packs `weight` [N, K] or [E, N, K], rounding to nearest if the format asks for it. A dense
/// result shares `weight` if that is row-major and on the right device. A GPU packs what lies on it
/// already, to the same bits as the host. Synchronises the stream.
LINFUSE_API Weight pack(const TensorView& weight, const PackOptions& options = {});

/// Keeps another tool's `codes` [N, K] exactly: W = (codes - zeros) * scales, with `scales` and
/// `zeros` [N, groups]. For experts, each has E as a first axis. Codes are in `options.words`, or
/// one to a byte: e4m3, signed integers, or a 4-bit float's bits. Zero points are whole numbers
/// from -128 to 128, or from -8 to 8 for int4. Scales are values, so decode MXFP4's exponents
/// first. Synchronises the stream.
LINFUSE_API Weight pack_quantized(const TensorView& codes, const TensorView& scales,
                                  const std::optional<TensorView>& zeros,
                                  const PackOptions& options);

/// Writes W to the row-major floating-point `out` [N, K] or [E, N, K], on the weight's device.
LINFUSE_API void dequantize(const WeightView& weight, const TensorView& out,
                            Stream stream = nullptr);

/// Writes a quantised weight's codes, as `pack_quantized` takes them, to an `out` of W's shape, on
/// the CPU or on the weight's device.
LINFUSE_API void unpack_codes(const WeightView& weight, const TensorView& out,
                              Stream stream = nullptr);

}  // namespace linfuse
