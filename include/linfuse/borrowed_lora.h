// LoRA on factors that stay in the caller's memory, for engines that have their own adapter store.
// Nothing checks the factors' values, and a NaN reaches only its own rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "linfuse/linear.h"
#include "linfuse/tensor.h"

namespace linfuse {

/// y[t] += scale · b[j] · (a[j] · x[t]), j = ids[t], with a[j] · x[t] kept in fp32
struct StackedLoraArgs {
  TensorView y;  ///< [tokens, N]
  TensorView x;  ///< [tokens, K]
  /// [slots, rank, K], with any strides. Without it, y[t] += scale · b[j] · x[t].
  std::optional<TensorView> a;
  TensorView b;  ///< [slots, N, rank], with any strides
  /// int32 or int64 [tokens]. A negative id leaves its row untouched. One past the slots throws on
  /// the CPU, and makes its row NaN on the GPU.
  TensorView ids;
  float scale = 1.0F;
  /// [tokens, rank]. If given, a[j] · x[t] is added to it, and b[j] multiplies that sum.
  std::optional<TensorView> buffer;
};

/// out[t] = B · (A · x[t]), with the factors of the request that owns token t, or 0 if it has none.
/// Requests own consecutive tokens. The tables are on the host, and are read during the call.
struct RequestLoraArgs {
  TensorView x;    ///< [tokens, K] packed, or [requests, length, K] padded
  TensorView out;  ///< like x, but N wide
  /// int32 [requests]: 0 for a context, or 1 for a generation, which owns one token.
  TensorView request_types;
  /// int32 [requests]: the tokens of each context. Only packed input needs it.
  std::optional<TensorView> context_lengths;
  TensorView ranks;  ///< int32 [requests]; 0 or less for no adapter
  /// int64 [requests, 2 or 3]: the addresses of A and B, dense, of x's type and on its device.
  TensorView pointers;
  std::int64_t max_rank = kMaxRank;
  /// Skips this many whole matrices at each address.
  std::int64_t weight_index = 0;
  /// A is [rank, K] and B is [N, rank], as PEFT keeps them. Otherwise [K, rank] and [rank, N].
  bool transposed = true;
};

/// `linear` with one adapter for all tokens. Each call rounds its factors to x's type in scratch.
struct AdaptedLinearArgs {
  struct Slice {
    std::int64_t width = 0;
    std::optional<AdapterSlice> factors;  ///< on x's device, with no gain or bias
  };

  LinearArgs layer;  ///< without adapters
  /// Up to 8 consecutive ranges of W's rows. If none has factors, the call is `layer` alone.
  std::vector<Slice> slices;
};

LINFUSE_API std::size_t scratch_bytes(const AdaptedLinearArgs& args);
LINFUSE_API std::size_t scratch_bytes(const StackedLoraArgs& args);
LINFUSE_API std::size_t scratch_bytes(const RequestLoraArgs& args);
/// As in linear.h. The other two need the most at the most tokens and the highest rank.
LINFUSE_API std::size_t max_scratch_bytes(const AdaptedLinearArgs& args);

/// Neither synchronises nor allocates on the device.
LINFUSE_API void linear(const AdaptedLinearArgs& args, Scratch scratch, Stream stream = nullptr);
LINFUSE_API void add_lora(const StackedLoraArgs& args, Scratch scratch, Stream stream = nullptr);
LINFUSE_API void lora_by_request(const RequestLoraArgs& args, Scratch scratch,
                                 Stream stream = nullptr);

}  // namespace linfuse
