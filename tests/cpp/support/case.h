// The description of one call. Its data follows from the seed.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "linfuse/linfuse.h"

namespace linfuse::test {

/// In elements: the gap after each row, and how far the first is from a 256-byte boundary.
struct Layout {
  int gap = 0;
  int offset = 0;
};

enum class Ids : std::uint8_t {
  kAllLast,  ///< not slot 0, which a broken fast path would give to everyone
  kAlternating,
  kShuffled,
  kRuns,
  kRunsThenSingles,  ///< continuous batching: a few prompts, then decode tokens
  kSomeNegative,
  kAllNegative,
  kSomeBad,  ///< an empty slot, and ids past the pool
};

enum class Order : std::uint8_t {
  kPlain,
  kShuffled,  ///< GPTQ's activation order
  kShard,     ///< a third of the inputs of such a layer, whose groups are no longer full
};

enum class Inputs : std::uint8_t { kPlain, kQuantizedPerToken, kQuantizedStatically };

/// Whether there is one, and where the sum of x and its residual goes.
enum class Norm : std::uint8_t { kNone, kAlone, kSumInResidual, kSumInX, kSumApart };

struct Case {
  std::uint64_t seed = 0;
  bool lora_only = false;  ///< `add_lora`, not `linear`
  bool exact = false;      ///< small integers and powers of two, whose sums fp32 holds exactly
  DType dtype = DType::kBFloat16;
  std::int64_t tokens = 1;
  std::int64_t k = 64;
  std::int64_t columns = 64;

  Format format = Format::kDense;
  bool zero_point = false;
  int group_size = 0;
  int block_rows = 1;  ///< that share their scales
  DType scale_dtype = DType::kFloat32;
  Order order = Order::kPlain;
  Inputs inputs = Inputs::kPlain;
  /// Tensor cores take weights with their groups' scales in them, in x's type, and so may x.
  bool weights_may_round = false;
  /// Hopper's fp8 tensor cores keep 14 bits of a sum, for up to 128 inputs.
  bool fp8_sums_may_truncate = false;
  int parts = 1;
  Gate gate = Gate::kNone;
  Activation activation = Activation::kNone;
  Swiglu swiglu;  ///< only for an expert's layer
  std::optional<DType> bias;
  std::optional<DType> residual;
  bool residual_is_out = false;
  std::optional<DType> out_dtype;
  Norm norm = Norm::kNone;  ///< not for an exact case
  DType norm_dtype = DType::kFloat32;
  bool batch_invariant = false;

  std::vector<int> ranks;  ///< of each adapter; 0 skips every slice. Empty for no pool
  int spare_rank = 0;      ///< the pool's max_rank, less the largest rank
  int slices = 1;          ///< of about equal width, unless `widths` is given
  std::vector<std::int64_t> widths;
  bool uneven_slices = false;  ///< an adapter's slices differ in rank, and some are skipped
  bool adjusted = false;       ///< most slices have a gain, a bias or both
  /// A is so large, and B so small, that about half of x · Aᵀ passes the range of fp16.
  bool large_shrunk = false;
  Ids ids = Ids::kShuffled;
  DType id_dtype = DType::kInt32;

  Layout x_layout;
  Layout weight_layout;
  Layout bias_layout;
  Layout residual_layout;
  Layout out_layout;
  Layout id_layout;
  Layout norm_layout;
  /// Inputs get allocations of their own size with no NaN around, for a memory checker.
  bool bare_inputs = false;
  std::optional<std::int64_t> nan_token;

  [[nodiscard]] std::int64_t n() const { return gate == Gate::kNone ? columns : 2 * columns; }
  [[nodiscard]] DType out_type() const { return out_dtype.value_or(dtype); }
  [[nodiscard]] bool in_place() const { return lora_only || residual_is_out; }
  [[nodiscard]] bool has_pool() const { return !ranks.empty(); }
  /// The last slot is left empty.
  [[nodiscard]] int slots() const { return static_cast<int>(ranks.size()) + 1; }
  [[nodiscard]] std::vector<std::int64_t> slice_widths() const;
};

/// `total` as at most `count` nearly equal positive terms.
std::vector<std::int64_t> split(std::int64_t total, int count);

std::ostream& operator<<(std::ostream& stream, const Case& c);

}  // namespace linfuse::test
