// y[t] = act(x[t] · Wᵀ + bias + s[a] · (x[t] · A[a]ᵀ) · B[a]ᵀ) + residual[t], a = adapter_ids[t]
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "linfuse/adapter_pool.h"
#include "linfuse/tensor.h"
#include "linfuse/weight.h"

namespace linfuse {

enum class Activation : std::uint8_t { kNone, kRelu, kSilu, kGelu, kGeluTanh };

/// RMSNorm in front of the layer, which then reads x · weight / sqrt(mean(x²) + eps), rounded to
/// x's type.
struct InputNorm {
  TensorView weight;  ///< [K], of any floating type
  float eps = 1e-6F;
  /// Like x. The norm then takes x + residual, rounded to x's type, in x's place.
  std::optional<TensorView> residual;
  /// Gets that sum, and may be x. By default the sum replaces `residual`.
  std::optional<TensorView> sum;
};

struct LinearArgs {
  TensorView x;  ///< [..., K]
  WeightView weight;
  TensorView out;                  ///< [..., N], or [..., N / 2] for a gated weight
  std::optional<TensorView> bias;  ///< [N]
  Activation activation = Activation::kNone;
  std::optional<PoolView> adapters;
  /// int32 or int64, one per token; negative for no adapter. An id past the pool or of an empty
  /// slot throws on the CPU, and makes its row NaN on the GPU.
  std::optional<TensorView> adapter_ids;
  std::optional<TensorView> residual;  ///< shaped like `out`, and may be `out`
  std::string_view kernel;             ///< forces a kernel by name
  std::optional<InputNorm> norm;
  /// A row's bits then depend on no other row, nor on whether the call has a pool.
  bool batch_invariant = false;
};

/// The adapter part alone, added to `y` in place.
struct AddLoraArgs {
  TensorView y;  ///< [..., N]
  TensorView x;  ///< [..., K]
  PoolView adapters;
  TensorView adapter_ids;
  std::string_view kernel;
};

/// `add_lora` for an embedding, whose inputs are one-hot. It costs tokens × rank × N, whatever K.
struct EmbeddingLoraArgs {
  /// int32 or int64, one per row of y. One outside the pool's K inputs fails as a bad id does.
  TensorView tokens;
  PoolView adapters;
  TensorView adapter_ids;
  TensorView y;  ///< [..., N]
};

/// Device memory for the length of one call, aligned to at least 16 bytes. A call is refused if the
/// part that it needs overlaps one of its tensors.
struct Scratch {
  void* data = nullptr;
  std::size_t bytes = 0;
};

struct Explanation {
  struct Rejection {
    std::string kernel;
    std::string reason;
  };

  std::string kernel;
  /// What the kernel chose, as name=value. "product=reference" says that cuBLASLt has no algorithm.
  std::string tiling;
  std::size_t scratch_bytes = 0;
  std::vector<Rejection> rejected;
};

struct AdaptedLinearArgs;
struct MatmulArgs;
struct MoeArgs;
struct RequestLoraArgs;
struct StackedLoraArgs;

/// A validated call and the kernel chosen for it. It points into the call's tensors.
class Plan {
 public:
  LINFUSE_API explicit Plan(const LinearArgs& args);
  LINFUSE_API explicit Plan(const AddLoraArgs& args);
  LINFUSE_API explicit Plan(const EmbeddingLoraArgs& args);
  LINFUSE_API explicit Plan(const MatmulArgs& args);
  LINFUSE_API explicit Plan(const MoeArgs& args);
  LINFUSE_API explicit Plan(const AdaptedLinearArgs& args);
  LINFUSE_API explicit Plan(const StackedLoraArgs& args);
  /// The host's tables are read here, and not by `run`.
  LINFUSE_API explicit Plan(const RequestLoraArgs& args);

  [[nodiscard]] LINFUSE_API std::string_view kernel() const;
  [[nodiscard]] LINFUSE_API std::size_t scratch_bytes() const;
  [[nodiscard]] LINFUSE_API Explanation explain() const;
  /// Only launches: it never synchronises, so it may be captured in a CUDA graph.
  LINFUSE_API void run(Scratch scratch, Stream stream = nullptr) const;

  class State;

 private:
  std::shared_ptr<const State> state_;
};

/// Plans and runs. `Plan::scratch_bytes` says how much scratch that takes.
LINFUSE_API void linear(const LinearArgs& args, Scratch scratch, Stream stream = nullptr);
LINFUSE_API void add_lora(const AddLoraArgs& args, Scratch scratch, Stream stream = nullptr);
LINFUSE_API void add_embedding_lora(const EmbeddingLoraArgs& args, Stream stream = nullptr);

/// The most scratch that this call needs on any leading part of its tokens: fewer may need more.
/// It plans every count, at a few µs each, and reads no tensor.
LINFUSE_API std::size_t max_scratch_bytes(const LinearArgs& args);
LINFUSE_API std::size_t max_scratch_bytes(const AddLoraArgs& args);

/// The kernel that a call would run, and why each other one was not chosen.
LINFUSE_API Explanation explain(const LinearArgs& args);
LINFUSE_API Explanation explain(const AddLoraArgs& args);

}  // namespace linfuse
