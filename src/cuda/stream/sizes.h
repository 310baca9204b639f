// What a problem and a tiling come to in stages and shared memory.
#pragma once

#include "core/kernel.h"
#include "cuda/formats/group_tables.h"
#include "cuda/stream/geometry.h"

namespace linfuse::cuda::stream {

/// Whether launches overlap, and an SM has the room for two useful blocks.
bool shares_sm(const DeviceInfo& device);

/// With windows that span a stage.
GroupTables tables_of(const Problem& problem, Geometry geometry);

/// Ring stages in all of K.
int k_stages(const Problem& problem, Geometry geometry);

/// The most tiles that one block takes.
std::int64_t rounds_of(const Problem& problem, const Tiling& tiling);

/// Whether a second launch is needed.
bool needs_finish(const Problem& problem, int k_splits);

/// Whether tiles hold gate rows with their up rows, so that the stream kernel can end the call.
bool pairs_rows(const Problem& problem, int k_splits);

/// Whether TMA can fetch W, eight rows at a time.
bool loads_by_tma(const Problem& problem, const DeviceInfo& device, int k_splits);

/// The stream kernel's ring. It has no stages if not even one fits.
SharedPlan plan_shared(const Problem& problem, const DeviceInfo& device, Geometry geometry,
                       const Tiling& tiling);

/// What the stream kernel leaves for the finish kernel.
int finish_shared_bytes(const DeviceInfo& device, Geometry geometry);

}  // namespace linfuse::cuda::stream
