#include "graph/schedule.h"

#include <algorithm>
#include <numeric>

#include "core/backend.h"
#include "core/problem.h"
#include "core/strided.h"
#include "graph/calls.h"
#include "strided/map.h"

namespace linfuse::graph {
namespace {

std::vector<Value> operands_of(const Body& body, const Step& step) {
  return step.partition != nullptr ? operands_of(step.partition->call) : body[step.node].operands;
}

class Scheduler {
 public:
  Scheduler(const ScheduleRequest& request, BufferPool& pool)
      : request_(request), body_(request.program.body), pool_(pool), held_(body_.size()) {
    for (std::size_t index = 0; index < request.inputs.size(); ++index) {
      held_[body_.inputs[index]].view = request.inputs[index];
    }
    for (const auto& [value, view] : request.constants.tensors()) held_[value].view = view;
    for (std::size_t index = 0; index < request.destinations.size(); ++index) {
      const TensorView& destination = request.destinations[index];
      if (is_row_major(destination)) destinations_.emplace(body_.outputs[index], destination);
    }
  }

  Schedule run() {
    std::vector<int> uses_left(body_.size());
    for (const Value value : body_.outputs) ++uses_left[value];
    for (const Step& step : request_.program.steps) {
      for (const Value value : operands_of(body_, step)) ++uses_left[value];
    }
    for (const Step& step : request_.program.steps) {
      add(step);
      temporaries_.clear();
      for (const Value value : operands_of(body_, step)) {
        if (--uses_left[value] == 0) held_[value].lease.reset();
      }
    }
    for (const Value value : body_.outputs) schedule_.outputs.push_back(view(value));
    return std::move(schedule_);
  }

 private:
  /// Views of a buffer share its lease.
  struct Held {
    TensorView view;
    Buffer lease;
  };

  [[nodiscard]] const TensorView& view(Value value) const { return held_[value].view; }

  [[nodiscard]] TensorView shape_of(Value value) const {
    return bound_shape(body_[value].type, request_.sizes, request_.program.options.device);
  }

  Held lease_like(const TensorView& like, DType dtype) {
    Buffer lease = pool_.lease(like.elements() * size_of(dtype));
    return {{lease.get(), dtype, like.device, std::span(like.sizes).first(like.axes)}, lease};
  }

  /// Gives a step's result its memory.
  const TensorView& place(Value value) {
    const auto found = destinations_.find(value);
    held_[value] = found != destinations_.end()
                       ? Held{found->second}
                       : lease_like(shape_of(value), body_[value].type.dtype);
    return view(value);
  }

  TensorView temporary_like(const TensorView& like, DType dtype) {
    return temporaries_.emplace_back(lease_like(like, dtype)).view;
  }

  /// `tensor` if it is row-major and of `dtype`, and otherwise a copy for this step that is.
  TensorView plain(const TensorView& tensor, std::optional<DType> dtype = std::nullopt) {
    if (is_row_major(tensor) && tensor.dtype == dtype.value_or(tensor.dtype)) return tensor;
    const TensorView copy = temporary_like(tensor, dtype.value_or(tensor.dtype));
    add_map({.out = copy, .in = tensor});
    return copy;
  }

  void add_map(const elementwise::Map& map) {
    schedule_.launches.push_back({[map](Stream stream) { elementwise::run(map, stream); }});
  }

  template <class Args>
  void add_call(const Args& args) {
    const Plan plan(args);
    const std::size_t bytes = plan.scratch_bytes();
    const Scratch scratch{bytes > 0 ? pool_.lease(bytes).get() : nullptr, bytes};
    schedule_.launches.push_back({[plan, scratch](Stream stream) { plan.run(scratch, stream); }});
  }

  void add(const Step& step) {
    if (step.partition == nullptr) {
      add_node(step.node);
    } else if (step.partition->call.is_layer) {
      add_layer(*step.partition);
    } else {
      add_matmul(step.partition->call, step.node);
    }
  }

  void add_node(Value value) {
    const Node& node = body_[value];
    const auto operand = [&](std::size_t index) { return view(node.operands[index]); };
    switch (node.op) {
      case Op::kTranspose: {
        Held& held = held_[value] = held_[node.operands[0]];
        std::swap(held.view.sizes[node.axis], held.view.sizes[node.other_axis]);
        std::swap(held.view.strides[node.axis], held.view.strides[node.other_axis]);
        return;
      }
      case Op::kMatmul:
        return add_matmul({.x = {node.operands[0]}, .branches = {{.weight = {node.operands[1]}}}},
                          value);
      case Op::kAdd: return add_map({.out = place(value), .in = operand(0), .addend = operand(1)});
      case Op::kMultiply:
        return add_map({.out = place(value), .in = operand(0), .scale = operand(1)});
      case Op::kDequantize: return add_dequantize(value);
      case Op::kRmsNorm: return add_norm(value);
      case Op::kOpaque: return add_opaque(value);
      default:
        return add_map({.out = place(value), .in = operand(0), .activation = node.activation});
    }
  }

  void add_dequantize(Value value) {
    const Node& node = body_[value];
    const auto along_axis = [&](std::size_t index) {
      TensorView tensor = index < node.operands.size() ? view(node.operands[index]) : TensorView{};
      while (tensor.axes > 0 && tensor.axes < node.axes() - node.axis)
        tensor = with_axis(tensor, tensor.axes);
      return tensor;
    };
    add_map({.out = place(value),
             .in = view(node.operands[0]),
             .zero = along_axis(2),
             .scale = along_axis(1)});
  }

  void add_norm(Value value) {
    const Node& node = body_[value];
    const TensorView x = plain(view(node.operands[0]));
    const TensorView weight = plain(view(node.operands[1]));
    const std::int64_t k = weight.sizes[0];
    TensorView padded = x;
    padded.sizes[x.axes - 1] = round_up(k, Normalization::kRowStep);
    const Held out = lease_like(padded, x.dtype);
    held_[value] = {column_range(out.view, 0, k), out.lease};
    if (x.elements() == 0) return;
    const Normalization job{{.device = x.device,
                             .tokens = x.elements() / k,
                             .k = k,
                             .x = rows_of(x),
                             .out = rows_of(out.view),
                             .norm = {.weight = rows_of(weight), .eps = node.eps}}};
    schedule_.launches.push_back({[job](Stream stream) {
      job.problem.device.type == DeviceType::kCpu ? cpu::run(job) : cuda::run(job, stream);
    }});
  }

  void add_opaque(Value value) {
    std::vector<TensorView> operands;
    for (const Value operand : body_[value].operands) operands.push_back(view(operand));
    schedule_.launches.push_back({[&function = body_[value].function, operands, out = place(value)](
                                      Stream stream) { function(operands, out, stream); },
                                  /*opaque=*/true});
  }

  void add_matmul(const Call& call, Value value) {
    const Views views = [&](Value operand) { return view(operand); };
    const Views scales = [&](Value operand) { return plain(view(operand), DType::kFloat32); };
    add_call(matmul_args(call, views, scales, place(value)));
  }

  void add_layer(const Partition& partition) {
    const Call& call = partition.call;
    std::vector<std::int64_t> widths;
    for (std::size_t index = 0; index < call.branches.size(); ++index) {
      const TensorView shape = shape_of(partition.outputs[call.gated ? 0 : index]);
      widths.push_back(shape.sizes[shape.axes - 1]);
    }
    AdaptedLinearArgs args = adapter_args(
        call, [&](Value operand) { return view(operand); }, widths);
    args.layer.x = plain(view(call.x.value));
    args.layer.weight = weight_of(call);
    args.layer.bias = bias_of(call, widths);
    if (call.residual != kNoValue) args.layer.residual = plain(view(call.residual));
    if (call.norm_weight != kNoValue) {
      args.layer.norm = {plain(view(call.norm_weight)), call.norm_eps};
    }
    args.layer.out = partition.outputs.size() == 1 ? place(partition.outputs[0])
                                                   : place_side_by_side(partition.outputs, widths);
    add_call(args);
  }

  WeightView weight_of(const Call& call) {
    const Gate gate = call.gated ? Gate::kStacked : Gate::kNone;
    if (const Weight* packed = request_.constants.quantized(call)) {
      WeightView weight = packed->view();
      weight.gate = gate;
      return weight;
    }
    std::vector<TensorView> parts;
    for (const Branch& branch : call.branches) {
      const Weight* packed = request_.constants.dense(branch);
      parts.push_back(packed != nullptr ? packed->view().parts[0]
                                        : plain(weight_rows(branch, view(branch.weight.value))));
    }
    return WeightView::dense(parts, gate);
  }

  /// The branches' biases end to end.
  std::optional<TensorView> bias_of(const Call& call, const std::vector<std::int64_t>& widths) {
    if (std::ranges::count(call.branches, kNoValue, &Branch::bias) == std::ssize(widths))
      return std::nullopt;
    if (widths.size() == 1) return plain(bias_vector(view(call.branches[0].bias)));
    const TensorView shape =
        bound_shape({DType::kFloat32, {std::reduce(widths.begin(), widths.end())}}, {},
                    request_.program.options.device);
    const TensorView all = temporary_like(shape, shape.dtype);
    std::int64_t first = 0;
    for (std::size_t index = 0; index < widths.size(); first += widths[index++]) {
      const Value bias = call.branches[index].bias;
      add_map({.out = column_range(all, first, widths[index]),
               .in = bias != kNoValue ? bias_vector(view(bias)) : request_.constants.zero()});
    }
    return all;
  }

  TensorView place_side_by_side(const std::vector<Value>& values,
                                const std::vector<std::int64_t>& widths) {
    TensorView shape = shape_of(values[0]);
    shape.sizes[shape.axes - 1] = std::reduce(widths.begin(), widths.end());
    const Held all = lease_like(shape, shape.dtype);
    std::int64_t first = 0;
    for (std::size_t index = 0; index < widths.size(); first += widths[index++]) {
      held_[values[index]] = {column_range(all.view, first, widths[index]), all.lease};
    }
    return all.view;
  }

  const ScheduleRequest& request_;
  const Body& body_;
  BufferPool& pool_;
  std::vector<Held> held_;
  std::vector<Held> temporaries_;
  std::map<Value, TensorView> destinations_;
  Schedule schedule_;
};

}  // namespace

TensorView bound_shape(const Type& type, const Sizes& sizes, Device device) {
  std::vector<std::int64_t> bound;
  bound.reserve(type.shape.size());
  for (const Axis& axis : type.shape)
    bound.push_back(axis.is_symbolic() ? sizes.at(axis.symbol) : axis.size);
  alignas(std::int64_t) static constexpr char kSomewhere = 0;  // a view is made with data
  TensorView shape(&kSomewhere, type.dtype, device, bound);
  shape.data = nullptr;
  return shape;
}

Schedule make_schedule(const ScheduleRequest& request, BufferPool& pool) {
  return Scheduler(request, pool).run();
}

}  // namespace linfuse::graph
