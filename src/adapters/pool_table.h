// How a pool lies in its device's memory: a table, and the factors of each loaded slot.
//
//   table:  int64 slice_begin[slices + 1], then SliceEntry entries[slots][slices]
//
// With E experts, the pool's slot s is the table's slots from s * E on, one for each expert.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"

namespace linfuse {

/// The rank of every slice of an empty slot. A loaded adapter that skips a slice has rank 0 there.
inline constexpr int kEmptySlot = -1;

struct SliceEntry {
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  std::int16_t rank = kEmptySlot;
  /// Whether an Adjustment for each row comes directly before B.
  bool adjusted = false;
  float scale = 0.0F;
};

struct alignas(8) Adjustment {
  float gain = 1.0F;
  float bias = 0.0F;
};

/// `from_end` is a row of W, less the row at which the slice ends.
LINFUSE_SHARED const Adjustment* adjustment_at(const SliceEntry& entry, int from_end) {
  return reinterpret_cast<const Adjustment*>(entry.b) + from_end;
}

/// Rows of factors are padded with zeros to a multiple of this many elements, 16 bytes or more.
inline constexpr int kFactorPadding = 8;

/// A is [rank, K].
LINFUSE_SHARED constexpr std::int64_t a_stride(std::int64_t k) {
  return round_up(k, kFactorPadding);
}

/// On the GPU B is [rank / 8, width, 8]: any run of rows is then contiguous in each plane, and
/// tensor cores read it without bank conflicts. On the CPU it is [rank, width], so that vectors run
/// along the outputs.
struct BLayout {
  int plane_ranks;
  std::int64_t rank_stride;  ///< from one plane to the next
  std::int64_t elements;

  [[nodiscard]] LINFUSE_SHARED constexpr std::int64_t index(std::int64_t row, int r) const {
    return r / plane_ranks * rank_stride + row * plane_ranks + r % plane_ranks;
  }
};

LINFUSE_SHARED constexpr BLayout b_layout(DeviceType device, std::int64_t width, int rank) {
  const int plane_ranks = device == DeviceType::kCpu ? 1 : kFactorPadding;
  const std::int64_t stride = round_up(width, kFactorPadding) * plane_ranks;
  return {plane_ranks, stride, ceil_div(rank, plane_ranks) * stride};
}

LINFUSE_SHARED constexpr std::size_t entries_offset(int slices, std::int64_t slot) {
  return (slices + 1) * sizeof(std::int64_t) + slot * slices * sizeof(SliceEntry);
}

LINFUSE_SHARED constexpr std::size_t table_bytes(int slices, int slots) {
  return entries_offset(slices, slots);
}

/// Slice s covers W's rows from element s up to element s + 1.
LINFUSE_SHARED const std::int64_t* slice_bounds(const AdapterData& adapters) {
  return static_cast<const std::int64_t*>(adapters.table);
}

/// One entry per slice.
LINFUSE_SHARED const SliceEntry* slot_entries(const AdapterData& adapters, std::int64_t slot) {
  return reinterpret_cast<const SliceEntry*>(static_cast<const std::byte*>(adapters.table) +
                                             entries_offset(adapters.slices, slot));
}

/// Whether a non-negative `id` names an adapter.
LINFUSE_SHARED bool is_loaded(const AdapterData& adapters, std::int64_t id) {
  return id < adapters.slots && slot_entries(adapters, id)->rank != kEmptySlot;
}

LINFUSE_SHARED int slice_of_row(const AdapterData& adapters, std::int64_t row) {
  int slice = 0;
  while (row >= slice_bounds(adapters)[slice + 1]) ++slice;
  return slice;
}

}  // namespace linfuse
