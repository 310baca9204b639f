// One validated call of `moe`. A pair is one of a token's choices: token * choices + choice.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "core/problem.h"

namespace linfuse {

struct MoeProblem {
  Device device;
  std::int64_t tokens = 0;
  int choices = 0;
  int experts = 0;
  /// Each has one expert's sizes, and the call's tokens and adapter ids. Its weight has all the
  /// experts' rows and places in turn, its bias a row for each, and its table a slot for each
  /// adapter and expert. Only `up.x` has data, and neither `out` has.
  Problem up;
  Problem down;
  Rows expert_ids;
  Rows expert_weights;
  Rows out;

  [[nodiscard]] bool empty() const { return tokens == 0 || down.n == 0; }
  [[nodiscard]] LINFUSE_SHARED std::int64_t pairs() const { return tokens * choices; }

  [[nodiscard]] LINFUSE_SHARED std::int64_t expert(std::int64_t token, int choice) const {
    return load_index(expert_ids.data, expert_ids.dtype, token * expert_ids.stride + choice);
  }

  /// Their data is null if neither layer has adapters.
  [[nodiscard]] Rows adapter_ids() const {
    return up.has_adapters() ? up.adapters.ids : down.has_adapters() ? down.adapters.ids : Rows{};
  }

  /// Of `layer`'s table.
  [[nodiscard]] LINFUSE_SHARED int slot(const Problem& layer, std::int64_t token,
                                        int expert) const {
    return layer.has_adapters() ? layer.adapters.slot(layer.adapters.id(token), expert, experts)
                                : -1;
  }
};

using MoeKernel = KernelOf<MoeProblem>;

/// `layer` with one expert's weight and bias.
inline Problem of_expert(Problem layer, std::int64_t expert) {
  WeightData& weight = layer.weight;
  const std::int64_t first = expert * layer.n;
  weight.parts[0].data += first * weight.parts[0].stride_bytes;
  weight.parts[0].end_row = layer.n;
  for (Rows* table : {&weight.scales, &weight.zeros}) {
    if (table->data == nullptr) continue;
    table->data =
        weight.grouped() ? table->row(first) : table->row(0) + first * size_of(table->dtype);
  }
  if (weight.places != nullptr) weight.places += expert * layer.k;
  if (weight.global_scales != nullptr) weight.global_scales += 2 * first;
  if (layer.bias.data != nullptr) layer.bias.data = layer.bias.row(expert);
  return layer;
}

}  // namespace linfuse
