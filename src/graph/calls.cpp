#include "graph/calls.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "core/strided.h"
#include "formats/code_layout.h"

namespace linfuse::graph {
namespace {

TensorView as_multiplied(const Operand& operand, const Views& views) {
  return operand.transposed ? transposed(views(operand.value)) : views(operand.value);
}

/// A contiguous tensor of the value's type, at an address of its own that planning never reads.
TensorView stand_in(const Body& body, Device device, Value value) {
  constexpr std::int64_t kAnySize = 16;  // the planner takes a call at every size or at none
  std::vector<std::int64_t> sizes;
  for (const Axis& axis : body[value].type.shape)
    sizes.push_back(axis.is_symbolic() ? kAnySize : axis.size);
  const std::uintptr_t address = (static_cast<std::uintptr_t>(value) + 1) << 38U;
  return {std::bit_cast<const void*>(address), body[value].type.dtype, device, sizes};
}

WeightView packed_stand_in(const Branch& branch, const TensorView& rows) {
  const std::int64_t n = rows.sizes[0];
  const std::int64_t k = rows.sizes[1];
  if (branch.weight_scale == kNoValue) {
    return WeightView::dense(TensorView(rows.data, rows.dtype, rows.device, {n, k}));
  }
  WeightView codes{.format = Format::kInt8,
                   .k = k,
                   .part_count = 1,
                   .parts = {TensorView(rows.data, DType::kInt8, rows.device,
                                        {n, code_row_bytes(Format::kInt8, false, k)})},
                   .scales = TensorView(rows.data, DType::kFloat32, rows.device, {n})};
  codes.seal = {codes, {.settled = true}};
  return codes;
}

}  // namespace

std::vector<Value> operands_of(const Call& call) {
  std::vector<Value> values;
  const auto add = [&](std::initializer_list<Value> more) {
    for (const Value value : more) {
      if (value != kNoValue && std::ranges::find(values, value) == values.end())
        values.push_back(value);
    }
  };
  add({call.x.value});
  for (const Branch& b : call.branches) {
    add({b.weight.value, b.weight_scale, b.weight_zero, b.bias, b.lora_a.value, b.lora_b.value});
  }
  add({call.scale_a, call.scale_b, call.residual, call.norm_weight});
  return values;
}

TensorView weight_rows(const Branch& branch, const TensorView& view) {
  return branch.weight.transposed ? view : transposed(view);
}

TensorView bias_vector(TensorView bias) {
  while (bias.axes > 1 && bias.sizes[0] == 1) bias = without_axis(bias, 0);
  return bias;
}

AdaptedLinearArgs adapter_args(const Call& call, const Views& views,
                               const std::vector<std::int64_t>& widths) {
  AdaptedLinearArgs args{.layer = {.activation = call.activation}};
  for (const Branch& branch : call.branches) {
    args.slices.push_back({widths[args.slices.size()]});
    if (branch.lora_a.value == kNoValue) continue;
    args.slices.back().factors = {transposed(as_multiplied(branch.lora_a, views)),
                                  transposed(as_multiplied(branch.lora_b, views)),
                                  branch.lora_scale};
  }
  return args;
}

MatmulArgs matmul_args(const Call& call, const Views& views, const Views& scale_views,
                       const TensorView& out) {
  const Branch& branch = call.branches.front();
  MatmulArgs args{.a = as_multiplied(call.x, views),
                  .b = as_multiplied(branch.weight, views),
                  .out = out,
                  .activation = call.activation};
  if (branch.bias != kNoValue) args.bias = bias_vector(views(branch.bias));
  if (call.scale_a != kNoValue) args.scale_a = scale_views(call.scale_a);
  if (call.scale_b != kNoValue) {
    const TensorView scale = scale_views(call.scale_b);
    args.scale_b = scale.axes == 1 ? with_axis(scale, 0) : scale;
  }
  return args;
}

void ask_planner(const Body& body, Device device, const Call& call, Value result) {
  const Views views = [&](Value value) { return stand_in(body, device, value); };
  if (!call.is_layer) {
    const Views scale_views = [&](Value value) {
      TensorView scale = views(value);
      scale.dtype = DType::kFloat32;
      return scale;
    };
    scratch_bytes(matmul_args(call, views, scale_views, views(result)));
    return;
  }
  // Each branch by itself, as a refusal then names the right shapes.
  for (const Branch& branch : call.branches) {
    const TensorView rows = weight_rows(branch, views(branch.weight.value));
    AdaptedLinearArgs args =
        adapter_args({.branches = {branch}, .activation = call.activation}, views, {rows.sizes[0]});
    args.layer.x = views(call.x.value);
    args.layer.weight = packed_stand_in(branch, rows);
    args.layer.out = views(result);
    if (branch.bias != kNoValue) args.layer.bias = bias_vector(views(branch.bias));
    if (call.residual != kNoValue) args.layer.residual = views(call.residual);
    scratch_bytes(args);
  }
}

}  // namespace linfuse::graph
