// A pool of one slot that lives in a call's scratch, filled from the caller's factors.
#pragma once

#include <cstdint>

#include "adapters/pool_table.h"
#include "core/strided.h"

namespace linfuse {

struct StagedAdapter {
  /// One factor, in groups of kFactorPadding neighbours of the pool's layout.
  struct Factor {
    Matrix source;  ///< [rank, length]
    void* destination = nullptr;
    int rank = 0;
    std::int64_t length = 0;
    BLayout layout{};  ///< A's is the same as B's on the CPU

    [[nodiscard]] LINFUSE_SHARED std::int64_t groups() const {
      return layout.elements / kFactorPadding;
    }

    LINFUSE_SHARED void write_group(std::int64_t group, DType dtype) const {
      const std::int64_t index = group * kFactorPadding;
      const std::int64_t plane = index / layout.rank_stride;
      const std::int64_t in_plane = index - plane * layout.rank_stride;
      const bool along_ranks = layout.plane_ranks > 1;
      struct alignas(16) {
        std::uint16_t bits[kFactorPadding];
      } narrow{};
      for (int i = 0; i < kFactorPadding; ++i) {
        const std::int64_t r = along_ranks ? plane * kFactorPadding + i : plane;
        const std::int64_t place = along_ranks ? in_plane / kFactorPadding : in_plane + i;
        const float value = r < rank && place < length ? source.real(r, place) : 0.0F;
        if (dtype == DType::kFloat32) static_cast<float*>(destination)[index + i] = value;
        narrow.bits[i] =
            dtype == DType::kFloat16 ? float_to_float16(value) : float_to_bfloat16(value);
      }
      if (dtype != DType::kFloat32) static_cast<decltype(narrow)*>(destination)[group] = narrow;
    }
  };

  static constexpr int kMaxSlices = WeightView::kMaxParts;

  Device device;
  DType dtype = DType::kFloat32;
  int slices = 0;
  int factor_count = 0;
  void* table = nullptr;
  std::int32_t* id = nullptr;  ///< the 0 that every token reads
  std::int64_t bounds[kMaxSlices + 1] = {};
  SliceEntry entries[kMaxSlices];
  Factor factors[2 * kMaxSlices];

  LINFUSE_SHARED void write_routing() const {
    auto* const written = static_cast<std::int64_t*>(table);
    for (int slice = 0; slice <= slices; ++slice) written[slice] = bounds[slice];
    auto* const slot = const_cast<SliceEntry*>(slot_entries({.table = table, .slices = slices}, 0));
    for (int slice = 0; slice < slices; ++slice) slot[slice] = entries[slice];
    *id = 0;
  }
};

}  // namespace linfuse
