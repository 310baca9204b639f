#include "operands.h"

#include <bit>

namespace linfuse::binding {

Scheme Scheme::take(Stack& stack) {
  return {static_cast<Format>(stack.take<std::int64_t>()),
          static_cast<Gate>(stack.take<std::int64_t>()),
          stack.take<std::int64_t>(),
          stack.take<std::int64_t>(),
          static_cast<Format>(stack.take<std::int64_t>()),
          stack.take<std::optional<double>>(),
          stack.take<bool>(),
          stack.take<bool>()};
}

Scheme Scheme::of(IntSpan fields) {
  const auto scale = std::bit_cast<float>(static_cast<std::uint32_t>(fields[5]));
  return {static_cast<Format>(fields[0]),
          static_cast<Gate>(fields[1]),
          fields[2],
          fields[3],
          static_cast<Format>(fields[4]),
          fields[5] < 0 ? std::nullopt : std::optional<double>(scale),
          fields[6] != 0,
          fields[7] != 0};
}

std::optional<ActivationQuantization> Scheme::quantization() const {
  if (activations == Format::kDense) return std::nullopt;
  return ActivationQuantization{activations, activation_scale};
}

WeightOperands WeightOperands::take(Stack& stack) {
  return {stack.take<std::vector<Tensor>>(),
          stack.take<Optional>(),
          stack.take<Optional>(),
          stack.take<Optional>(),
          stack.take<Optional>(),
          Scheme::take(stack)};
}

WeightView WeightOperands::view(Arguments& arguments, std::string_view name) const {
  if (matrices.empty() || matrices.size() > WeightView::kMaxParts) {
    arguments.fail(name, "has " + std::to_string(matrices.size()) + " matrices, expected 1 to " +
                             std::to_string(WeightView::kMaxParts));
  }
  WeightView weight;
  weight.format = scheme.format;
  weight.gate = scheme.gate;
  for (const Tensor& matrix : matrices) {
    weight.parts[weight.part_count++] = arguments.row_major(name, matrix);
  }
  if (scheme.format == Format::kDense) {
    weight.k = WeightView::dense(weight.parts[0]).k;
    return weight;
  }
  weight.k = scheme.k;
  weight.scales = arguments.view("scales", scales);
  weight.zeros = arguments.view("zeros", zeros);
  weight.places = arguments.view("places", places);
  weight.global_scales = arguments.view("global_scales", global_scales);
  weight.group_size = scheme.group_size;
  weight.activations = scheme.quantization();
  weight.seal = {weight,
                 {.fits_float16 = scheme.fits_float16,
                  .has_block_scales = scheme.has_block_scales,
                  .settled = true}};
  return weight;
}

PoolOperands PoolOperands::take(Stack& stack) {
  PoolOperands pool{stack.take<Optional>()};
  for (std::int64_t& field : pool.fields) field = stack.take<std::int64_t>();
  return pool;
}

Ints PoolOperands::fields_of(const PoolView& pool) {
  return {pool.k,      pool.n, pool.slices, pool.slots, pool.max_rank, static_cast<int>(pool.dtype),
          pool.experts};
}

std::optional<PoolView> PoolOperands::view(const Arguments& arguments) const {
  if (!table) return std::nullopt;
  const TensorView memory = arguments.view("adapters", *table);
  const auto [k, n, slices, slots, max_rank, dtype, experts] = fields;
  return PoolView{.table = memory.data,
                  .k = k,
                  .n = n,
                  .slices = static_cast<int>(slices),
                  .slots = static_cast<int>(slots),
                  .max_rank = static_cast<int>(max_rank),
                  .dtype = static_cast<DType>(dtype),
                  .device = memory.device,
                  .experts = static_cast<int>(experts)};
}

std::vector<std::string> fields_of(const Explanation& explanation) {
  std::vector<std::string> fields{explanation.kernel, explanation.tiling,
                                  std::to_string(explanation.scratch_bytes)};
  for (const auto& [name, reason] : explanation.rejected) {
    fields.insert(fields.end(), {name, reason});
  }
  return fields;
}

}  // namespace linfuse::binding
