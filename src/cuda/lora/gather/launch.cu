// Picks and launches the kernel of a gathered product.
#include <algorithm>
#include <limits>

#include "core/check.h"
#include "cuda/common/runtime.h"
#include "cuda/lora/gather/deep.cuh"
#include "cuda/lora/gather/wide.cuh"

namespace linfuse::cuda::gathered {
namespace {

/// With so few tokens, small blocks spread the work over more of the card.
constexpr std::int64_t kFewDeepTokens = 64;
constexpr int kFewRows = 2;
/// Tiles of tokens read a factor once for a whole run, but take its runs one after another.
constexpr std::int64_t kFewWideTokens = 256;
constexpr int kWideTileTokens = 8;

dim3 grid_of(std::int64_t blocks) {
  if (blocks > std::numeric_limits<int>::max()) {
    throw DeviceError(concat("a LoRA product needs ", blocks, " blocks, more than CUDA launches"));
  }
  return {static_cast<unsigned>(blocks)};
}

template <int kRows, class Source>
void launch_deep(const Product& product, const Source& source, Stream stream) {
  const std::int64_t row_blocks = ceil_div(product.max_outputs, kRows);
  const bool packs_x = product.x.dtype == product.dtype && product.x.aligned_to(sizeof(uint4));
  launch(deep_kernel<Source, kRows>,
         {grid_of(product.tokens * row_blocks), kDeepThreads, sizeof(WarpSums), /*overlap=*/true},
         DeepParams<Source>{product, static_cast<unsigned>(row_blocks), packs_x, source}, stream);
}

template <int kTokens, class Source>
void launch_wide(const Product& product, const Source& source, Stream stream) {
  const auto chunks =
      static_cast<int>(std::max<std::int64_t>(ceil_div(product.max_inputs, kChunk), 1));
  // A tile has enough arithmetic to hide scattered loads, and would pay for the lanes' shuffles.
  const int lane_shift = kTokens > 1 || chunks < 2 ? 0 : chunks < 4 ? 1 : 2;
  const std::int64_t column_blocks =
      ceil_div(ceil_div(product.max_outputs, kQuad) << lane_shift, kWideThreads);
  const int shared_bytes = kTokens * chunks * kChunk * static_cast<int>(sizeof(float));
  launch(wide_kernel<Source, kTokens>,
         {grid_of(ceil_div(product.tokens, kTokens) * column_blocks), kWideThreads, shared_bytes,
          /*overlap=*/true},
         WideParams<Source>{product, static_cast<unsigned>(column_blocks), lane_shift, source},
         stream);
}

template <class Source>
void run(const Product& product, const Source& source, Stream stream) {
  const DeviceScope scope(product.device.index);
  const bool wide = product.max_inputs < product.max_outputs && product.max_inputs <= kMaxRank;
  if (wide && product.tokens <= kFewWideTokens) {
    launch_wide<1>(product, source, stream);
  } else if (wide) {
    launch_wide<kWideTileTokens>(product, source, stream);
  } else if (product.tokens <= kFewDeepTokens) {
    launch_deep<kFewRows>(product, source, stream);
  } else {
    launch_deep<kMmaRows>(product, source, stream);
  }
}

}  // namespace
}  // namespace linfuse::cuda::gathered

namespace linfuse::cuda {

void run(const gather::Product& product, const gather::Stack& source, Stream stream) {
  gathered::run(product, source, stream);
}

void run(const gather::Product& product, const gather::Table& source, Stream stream) {
  gathered::run(product, source, stream);
}

}  // namespace linfuse::cuda
