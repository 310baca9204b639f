// Sizes that the shrinks share.
#pragma once

namespace linfuse::cuda::lora {

/// The rows of one `mma`: a shrink unit is this many ranks of one adapter and slice.
inline constexpr int kUnitRanks = 16;
/// Room for the table of a pool of 32 slots and 4 slices.
inline constexpr int kCopiedTableWords = 400;

}  // namespace linfuse::cuda::lora
