#include "linfuse/executor.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <set>

#include "core/backend.h"
#include "core/footprint.h"
#include "core/profiler_range.h"
#include "graph/schedule.h"
#include "strided/map.h"

namespace linfuse::graph {
namespace {

constexpr Check kCheck{"Executor"};

using Tensors = std::span<const TensorView>;

void check_runnable(const Program::State& program) {
  std::set<std::string> symbols;
  for (const Value input : program.body.inputs) {
    for (const Axis& axis : program.body[input].type.shape) symbols.insert(axis.symbol);
  }
  for (const Value value : program.leftovers) {
    const Node& node = program.body[value];
    if (node.op != Op::kOpaque) continue;
    if (!node.function) kCheck.fail(mention(program.body, value), " has no function, expected one");
    for (const Axis& axis : node.type.shape) {
      if (!axis.is_symbolic() || symbols.contains(axis.symbol)) continue;
      kCheck.fail(mention(program.body, value), " has the axis ", axis,
                  ", expected one that an input has");
    }
  }
}

Sizes bind_sizes(const Program::State& program, Tensors inputs) {
  if (inputs.size() != program.body.inputs.size()) {
    kCheck.fail("got ", inputs.size(), " inputs, expected ", program.body.inputs.size());
  }
  Sizes sizes;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const Node& node = program.body[program.body.inputs[index]];
    const TensorView& input = inputs[index];
    const auto fail = [&](const auto&... detail) {
      kCheck.fail(node.name, " is ", input.dtype, shape_text(input), ", expected ", node.type,
                  detail...);
    };
    kCheck.device(node.name, input.device, program.options.device);
    if (input.dtype != node.type.dtype || input.axes != node.axes()) fail();
    for (int axis = 0; axis < input.axes; ++axis) {
      const Axis& declared = node.type.shape[axis];
      if (!declared.is_symbolic()) {
        if (declared.size != input.sizes[axis]) fail();
      } else if (const std::int64_t size =
                     sizes.emplace(declared.symbol, input.sizes[axis]).first->second;
                 size != input.sizes[axis]) {
        fail(" with ", declared, " = ", size);
      }
    }
  }
  return sizes;
}

void check_outputs(Tensors outputs, Tensors expected, Tensors inputs) {
  if (outputs.size() != expected.size()) {
    kCheck.fail("got ", outputs.size(), " outputs, expected ", expected.size());
  }
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const TensorView& out = outputs[index];
    const std::string name = concat("output ", index);
    kCheck.dtype(name, out.dtype, expected[index].dtype);
    kCheck.device(name, out.device, expected[index].device);
    if (shape_text(out) != shape_text(expected[index])) {
      kCheck.fail(name, " has shape ", shape_text(out), ", expected ", shape_text(expected[index]));
    }
    const auto overlaps = [&](const TensorView& other) {
      return overlap(Footprint::span_of(out), Footprint::span_of(other));
    };
    if ((out.elements() > 0 && may_overlap_itself(out)) || std::ranges::any_of(inputs, overlaps) ||
        std::ranges::any_of(outputs.first(index), overlaps)) {
      kCheck.fail(name, " overlaps itself or another tensor, expected its own memory");
    }
  }
}

/// For each input, whether it is a matrix that something is multiplied by.
std::vector<bool> find_weights(const Body& body) {
  std::vector<bool> is_weight(body.size());
  for (Value value = body.size() - 1; value >= 0; --value) {
    const Node& node = body[value];
    if (node.op == Op::kMatmul && body[node.operands[1]].axes() == 2)
      is_weight[node.operands[1]] = true;
    const bool converts =
        node.op == Op::kTranspose || node.op == Op::kCast || node.op == Op::kDequantize;
    if (is_weight[value] && converts) is_weight[node.operands[0]] = true;
  }
  std::vector<bool> inputs;
  inputs.reserve(body.inputs.size());
  for (const Value value : body.inputs) inputs.push_back(is_weight[value]);
  return inputs;
}

void copy_all(Tensors sources, Tensors destinations, Stream stream) {
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const TensorView& from = sources[index];
    const TensorView& to = destinations[index];
    if (from.data != to.data) elementwise::copy(from, to, stream);
  }
}

/// A schedule with memory of its own, in which each run of launches between opaque nodes is one
/// CUDA graph.
class Capture {
 public:
  Capture(ScheduleRequest request, const std::vector<bool>& weights, const Allocator& allocator)
      : device_(request.program.options.device), pool_(allocator, device_), order_(device_.index) {
    std::vector<Buffer> leases;
    for (const TensorView& input : request.inputs) {
      if (weights[inputs_.size()]) {
        inputs_.push_back(input);
        continue;
      }
      leases.push_back(pool_.lease(input.elements() * size_of(input.dtype)));
      inputs_.emplace_back(leases.back().get(), input.dtype, device_,
                           std::span(input.sizes).first(input.axes));
    }
    request.inputs = inputs_;
    Schedule schedule = make_schedule(request, pool_);
    outputs_ = std::move(schedule.outputs);
    for (auto begin = schedule.launches.begin(); begin != schedule.launches.end();) {
      if (begin->opaque) {
        segments_.push_back((begin++)->run);
        continue;
      }
      const auto end =
          std::ranges::find(begin, schedule.launches.end(), true, &Schedule::Launch::opaque);
      segments_.push_back(cuda::capture(device_.index, [&](Stream stream) {
        for (; begin != end; ++begin) begin->run(stream);
      }));
    }
  }

  void replay(Tensors inputs, Tensors outputs, Stream stream) const {
    order_.take(stream, [&](Stream on) {
      copy_all(inputs, inputs_, on);
      for (const cuda::Launch& segment : segments_) segment(on);
      copy_all(outputs_, outputs, on);
    });
  }

  [[nodiscard]] std::size_t bytes() const { return pool_.bytes(); }

 private:
  Device device_;
  BufferPool pool_;
  std::vector<TensorView> inputs_;
  std::vector<TensorView> outputs_;
  std::vector<cuda::Launch> segments_;
  cuda::StreamOrder order_;  ///< last, so that it waits before the rest is freed
};

}  // namespace

class Executor::State {
 public:
  State(std::shared_ptr<const Program::State> program, ExecutorOptions options)
      : program_(std::move(program)),
        options_(std::move(options)),
        constants_(*program_, options_),
        weights_(find_weights(program_->body)) {
    statistics_.packed_bytes = constants_.bytes();
  }

  [[nodiscard]] std::vector<TensorView> output_shapes(Tensors inputs) const {
    return output_shapes(bind_sizes(*program_, inputs));
  }

  [[nodiscard]] std::vector<TensorView> output_shapes(const Sizes& sizes) const {
    std::vector<TensorView> shapes;
    for (const Value value : program_->body.outputs) {
      shapes.push_back(bound_shape(program_->body[value].type, sizes, program_->options.device));
    }
    return shapes;
  }

  void run(Tensors inputs, Tensors outputs, Stream stream) {
    const ProfilerRange range("Executor.run");
    const Sizes sizes = bind_sizes(*program_, inputs);
    check_outputs(outputs, output_shapes(sizes), inputs);
    const Device device = program_->options.device;
    const bool on_gpu = device.type == DeviceType::kCuda;
    if (on_gpu && cuda::is_capturing(device.index, stream)) {
      refuse_default_allocator();
    } else if (on_gpu && options_.cuda_graphs > 0) {
      const std::lock_guard lock(mutex_);
      capture_for(sizes, inputs).replay(inputs, outputs, stream);
      return;
    }
    BufferPool pool(options_.allocator, device);
    const Schedule schedule = make_schedule({*program_, constants_, sizes, inputs, outputs}, pool);
    for (const Schedule::Launch& launch : schedule.launches) launch.run(stream);
    copy_all(schedule.outputs, outputs, stream);
    const std::lock_guard lock(mutex_);
    statistics_.buffer_bytes = pool.bytes();
  }

  [[nodiscard]] Statistics statistics() const {
    const std::lock_guard lock(mutex_);
    return statistics_;
  }

 private:
  using Key = std::vector<std::int64_t>;

  /// The caller's graph would keep the addresses of buffers that the run frees.
  void refuse_default_allocator() const {
    const auto* function = options_.allocator.target<decltype(&allocate)>();
    if (function == nullptr || *function != &allocate) return;
    kCheck.fail(
        "the stream is being captured, expected an allocator whose memory lasts as long "
        "as that graph");
  }

  [[nodiscard]] Key key_of(const Sizes& sizes, Tensors inputs) const {
    Key key;
    for (const auto& [symbol, size] : sizes) key.push_back(size);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      if (!weights_[index]) continue;
      const TensorView& weight = inputs[index];
      key.insert(key.end(), {reinterpret_cast<std::intptr_t>(weight.data), weight.strides[0],
                             weight.strides[1]});
    }
    return key;
  }

  const Capture& capture_for(const Sizes& sizes, Tensors inputs) {
    Key key = key_of(sizes, inputs);
    const auto found = std::ranges::find(captures_, key, &Cached::key);
    if (found != captures_.end()) {
      captures_.splice(captures_.begin(), captures_, found);
      ++statistics_.replays;
    } else {
      if (std::ssize(captures_) == options_.cuda_graphs) captures_.pop_back();
      statistics_.cached = std::ssize(captures_);
      captures_.push_front(
          {std::move(key),
           std::make_unique<Capture>(ScheduleRequest{*program_, constants_, sizes, inputs},
                                     weights_, options_.allocator)});
      ++statistics_.captures;
      ++statistics_.cached;
    }
    statistics_.buffer_bytes = captures_.front().capture->bytes();
    return *captures_.front().capture;
  }

  struct Cached {
    Key key;
    std::unique_ptr<Capture> capture;
  };

  std::shared_ptr<const Program::State> program_;
  ExecutorOptions options_;
  Constants constants_;
  std::vector<bool> weights_;
  mutable std::mutex mutex_;
  Statistics statistics_;
  std::list<Cached> captures_;  ///< the most recently used first
};

Executor::Executor(const Program& program, ExecutorOptions options) {
  kCheck.range("cuda_graphs", options.cuda_graphs, 0, INT32_MAX);
  check_runnable(*program.state_);
  state_ = std::make_unique<State>(program.state_, std::move(options));
}

Executor::Executor(Executor&& other) noexcept = default;
Executor& Executor::operator=(Executor&& other) noexcept = default;
Executor::~Executor() = default;

std::vector<TensorView> Executor::output_shapes(Tensors inputs) const {
  return state_->output_shapes(inputs);
}

void Executor::run(Tensors inputs, Tensors outputs, Stream stream) {
  state_->run(inputs, outputs, stream);
}

Executor::Statistics Executor::statistics() const { return state_->statistics(); }

}  // namespace linfuse::graph
