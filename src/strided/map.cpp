#include "strided/map.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/backend.h"
#include "strided/map_tiles.h"

namespace linfuse::elementwise {
namespace {

using Operands = std::vector<TensorView*>;

/// Gives `out` and the operands that are present one shape, of as few axes as will do.
Operands align_operands(Map& map) {
  Operands operands{&map.out};
  for (TensorView* input : {&map.in, &map.zero, &map.scale, &map.second_scale, &map.addend}) {
    if (input->data == nullptr) continue;
    *input = broadcast_to(*input, map.out).value();
    operands.push_back(input);
  }
  for (int axes = merge_axes(operands, map.out.axes); axes < 2; ++axes) {
    for (TensorView* operand : operands) *operand = with_axis(*operand, 0);
  }
  return operands;
}

TiledMap::Arithmetic arithmetic_of(const Map& map, const Operands& operands) {
  const bool plain = map.activation == Activation::kNone;
  if (plain && operands.size() == 2 && map.in.dtype == map.out.dtype) {
    return TiledMap::Arithmetic::kCopy;
  }
  const bool integers =
      std::ranges::all_of(operands, [](const TensorView* t) { return is_integer(t->dtype); });
  return integers && (plain || map.activation == Activation::kRelu) ? TiledMap::Arithmetic::kInteger
                                                                    : TiledMap::Arithmetic::kReal;
}

/// Wide tiles, or square ones if an operand is transposed, so that its cache lines are used whole.
int column_bits_of(const Map& map, const Operands& operands) {
  const bool transposes = row_count(map.out) > 1 && std::ranges::any_of(operands, [](auto* t) {
                            return t->strides[t->axes - 1] > 1;
                          });
  const auto needed = std::bit_width(static_cast<std::uint64_t>(column_count(map.out) - 1));
  return std::min(static_cast<int>(needed), transposes ? kTileBits / 2 : kTileBits);
}

void run_on_cpu(const TiledMap& job) {
  constexpr std::int64_t kTilesWorthThreads = 8;
#pragma omp parallel for schedule(static) if (job.tiles >= kTilesWorthThreads)
  for (std::int64_t index = 0; index < job.tiles; ++index) Tile(job, index).compute(0, 1);
}

}  // namespace

void run(Map map, Stream stream) {
  if (map.out.elements() == 0) return;
  const Operands operands = align_operands(map);
  TiledMap job{map, arithmetic_of(map, operands), column_bits_of(map, operands)};
  job.row_tiles = ceil_div(row_count(map.out), kTileElements >> job.column_bits);
  job.column_tiles = ceil_div(column_count(map.out), 1 << job.column_bits);
  job.tiles = batch_count(map.out) * job.row_tiles * job.column_tiles;
  if (map.out.device.type == DeviceType::kCpu) {
    run_on_cpu(job);
  } else {
    cuda::run(job, stream);
  }
}

}  // namespace linfuse::elementwise
