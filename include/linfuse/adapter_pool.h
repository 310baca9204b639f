// The LoRA adapters of one layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "linfuse/memory.h"
#include "linfuse/tensor.h"

namespace linfuse {

inline constexpr int kMaxRank = 1024;
inline constexpr int kMaxPoolSlices = 256;

struct PoolOptions {
  std::int64_t k = 0;
  /// Slices are consecutive ranges of W's rows. Each has its own A, B and rank.
  std::vector<std::int64_t> widths;
  std::int64_t slots = 16;
  std::int64_t max_rank = 64;
  DType dtype = DType::kFloat32;
  Device device;
  Stream stream = nullptr;
  Allocator allocator = allocate;
  /// Takes every slot's memory at once, for `max_rank`. `set` needs that.
  bool reserve = false;
  /// For `moe`: each adapter then has factors for each of these. 0 for a plain layer.
  std::int64_t experts = 0;
};

/// What a call needs to know of a pool. Loading and unloading change none of it.
struct PoolView {
  const void* table = nullptr;
  std::int64_t k = 0;
  std::int64_t n = 0;
  int slices = 0;
  int slots = 0;
  int max_rank = 0;
  DType dtype = DType::kFloat32;
  Device device;
  int experts = 0;
};

/// One slice of an adapter. Before the layer's own bias, its rows give
/// gain * (x · Wᵀ + scale * (x · Aᵀ) · Bᵀ) + bias. In a pool with experts there is no gain or bias,
/// and A and B each have a first axis of E, or of 1 if the experts share it.
struct AdapterSlice {
  TensorView a;  ///< [rank, K], of any floating-point type, strides and device
  TensorView b;  ///< [width, rank], likewise
  float scale = 1.0F;
  std::optional<TensorView> gain;  ///< [width], likewise; DoRA's magnitude over the row's norm
  std::optional<TensorView> bias;  ///< [width], likewise
};

/// An adapter in host memory, checked and laid out for pools of one shape, type and kind of device.
/// It is immutable, and copies share their memory.
class PreparedAdapter {
 public:
  struct State;

 private:
  friend class AdapterPool;
  PreparedAdapter() = default;

  std::shared_ptr<const State> state_;
};

/// A fixed table of slots on one device. Unless reserved, memory follows the ranks that are loaded.
class AdapterPool {
 public:
  LINFUSE_API explicit AdapterPool(PoolOptions options);

  /// Copies an adapter into `slot`, replacing what was there, or throws and changes nothing.
  /// `slices` has one entry per slice, empty to skip it. Synchronises the stream; no other stream
  /// may be using the slot.
  LINFUSE_API void load(std::int64_t slot, std::span<const std::optional<AdapterSlice>> slices,
                        Stream stream = nullptr);
  /// The same in two steps, for an adapter that comes and goes. All of the work is in the first.
  /// The second is one copy, which is quickest if `host_allocator` pins; on the CPU it shares.
  [[nodiscard]] LINFUSE_API PreparedAdapter
  prepare(std::span<const std::optional<AdapterSlice>> slices,
          const Allocator& host_allocator = allocate, Stream stream = nullptr) const;
  LINFUSE_API void load(std::int64_t slot, const PreparedAdapter& adapter, Stream stream = nullptr);
  /// Like `load`, but it only launches, and neither allocates nor waits. Factors are on the pool's
  /// device or pinned, and must last until the stream has read them. There is no gain or bias. A
  /// slice with a value that is not finite in the pool's type makes NaN of its own tokens' outputs.
  LINFUSE_API void set(std::int64_t slot, std::span<const std::optional<AdapterSlice>> slices,
                       Stream stream = nullptr);
  /// Empties `slot` and frees any memory that is not reserved, under the same terms as `load`.
  LINFUSE_API void unload(std::int64_t slot, Stream stream = nullptr);

  [[nodiscard]] const PoolView& view() const { return view_; }
  [[nodiscard]] LINFUSE_API std::size_t bytes() const;

 private:
  struct Slot {
    Buffer factors;
    std::size_t bytes = 0;
  };

  /// `factors` go to a reserved slot's own memory. Any other slot takes `contents` for its memory.
  void replace(std::int64_t slot, const void* entries, std::span<const std::byte> factors,
               Slot contents, Stream stream);

  PoolOptions options_;
  PoolView view_;
  Buffer table_;
  mutable std::mutex mutex_;
  std::vector<Slot> slots_;
};

}  // namespace linfuse
