// `linear` with an adapter in the caller's memory: stage it as a pool, then run the usual kernels.
#include <algorithm>
#include <cmath>

#include "core/call_scratch.h"
#include "core/describe.h"
#include "core/scratch.h"
#include "dispatch/launch.h"
#include "linfuse/borrowed_lora.h"
#include "lora/staged_adapter.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckLinear;

void check_factors(const AdapterSlice& factors, std::int64_t width, const Problem& problem) {
  kCheck.axes("the adapter's a", factors.a, 2);
  const std::int64_t rank = factors.a.sizes[0];
  kCheck.range("the adapter's rank", rank, 1, kMaxRank);
  kCheck.shape("the adapter's a", factors.a, {rank, problem.k});
  kCheck.shape("the adapter's b", factors.b, {width, rank});
  for (const TensorView* factor : {&factors.a, &factors.b}) {
    kCheck.floating("the adapter", factor->dtype);
    kCheck.device("the adapter", factor->device, problem.device);
  }
  if (factors.gain || factors.bias) {
    kCheck.fail("the adapter has a gain or a bias, expected those only in a pool");
  }
  if (!std::isfinite(factors.scale)) {
    kCheck.fail("the adapter's scale is ", factors.scale, ", expected a finite number");
  }
}

void check_slices(const AdaptedLinearArgs& args, const Problem& problem) {
  kCheck.range("the number of slices", std::ssize(args.slices), 1, StagedAdapter::kMaxSlices);
  kCheck.range("K, with an adapter,", problem.k, 1, INT32_MAX);
  std::int64_t rows = 0;
  for (const auto& [width, factors] : args.slices) {
    kCheck.range("a slice's width", width, 1, INT32_MAX);
    if (factors) check_factors(*factors, width, problem);
    rows += width;
  }
  if (rows != problem.n) kCheck.fail("the slices cover ", rows, " rows, expected ", problem.n);
}

/// The scratch of a call, and the steps that use it.
class Route {
 public:
  Route(const AdaptedLinearArgs& args, void* scratch)
      : problem_(describe(args.layer)), device_(query_device(problem_.device)), carver_(scratch) {
    if (problem_.has_adapters()) kCheck.fail("got a pool, expected slices in its place");
    if (std::ranges::any_of(args.slices,
                            [](const auto& slice) { return slice.factors.has_value(); })) {
      check_slices(args, problem_);
      carve_adapter(args);
    }
    choice_ = choose(kCheck, problem_, device_, args.layer.kernel);
    layer_scratch_ = carver_.take<std::byte>(static_cast<std::int64_t>(choice_.scratch_bytes));
  }

  [[nodiscard]] std::size_t scratch_bytes() const {
    return carver_.bytes() > 0 ? carver_.bytes() + ScratchCarver::kAlignment : 0;
  }

  [[nodiscard]] std::size_t max_scratch_bytes(std::string_view kernel) const {
    const std::size_t most = linfuse::max_scratch_bytes(kCheck, problem_, device_, kernel);
    return carver_.bytes() - choice_.scratch_bytes + most + ScratchCarver::kAlignment;
  }

  void run(Stream stream) const {
    if (problem_.empty()) return;
    if (adapter_.slices > 0 && device_.type == DeviceType::kCuda) stage_on_cuda(adapter_, stream);
    if (adapter_.slices > 0 && device_.type == DeviceType::kCpu) stage_on_cpu();
    launch(kCheck, choice_, problem_, device_, layer_scratch_, stream);
  }

 private:
  void carve_adapter(const AdaptedLinearArgs& args) {
    const auto slices = static_cast<int>(args.slices.size());
    adapter_.device = problem_.device;
    adapter_.dtype = problem_.x.dtype;
    adapter_.slices = slices;
    adapter_.table = carver_.take<std::byte>(static_cast<std::int64_t>(table_bytes(slices, 1)));
    adapter_.id = carver_.take<std::int32_t>(1);
    int max_rank = 0;
    for (int index = 0; index < slices; ++index) {
      const auto& [width, factors] = args.slices[index];
      adapter_.bounds[index + 1] = adapter_.bounds[index] + width;
      adapter_.entries[index] = {.rank = 0};
      if (!factors) continue;
      const auto rank = static_cast<int>(factors->a.sizes[0]);
      const std::int64_t stride = a_stride(problem_.k);
      adapter_.entries[index] = {
          .a = carve_factor(factors->a, {1, stride, rank * stride}),
          .b = carve_factor(transposed(factors->b), b_layout(device_.type, width, rank)),
          .rank = static_cast<std::int16_t>(rank),
          .scale = factors->scale};
      max_rank = std::max(max_rank, rank);
    }
    // A call that only asks for its size has no table yet, but must be planned as having one.
    problem_.adapters = {.table = adapter_.table != nullptr ? adapter_.table : this,
                         .slices = slices,
                         .slots = 1,
                         .max_rank = max_rank,
                         .ids = {adapter_.id, 0, DType::kInt32},
                         .staged = true};
  }

  const std::byte* carve_factor(const TensorView& source, const BLayout& layout) {
    auto* const memory = carver_.take<std::byte>(layout.elements * size_of(adapter_.dtype));
    adapter_.factors[adapter_.factor_count++] = {
        Matrix(source, 0), memory, static_cast<int>(source.sizes[0]), source.sizes[1], layout};
    return memory;
  }

  void stage_on_cpu() const {
    adapter_.write_routing();
    for (const auto& factor : std::span(adapter_.factors, adapter_.factor_count)) {
#pragma omp parallel for schedule(static)
      for (std::int64_t group = 0; group < factor.groups(); ++group)
        factor.write_group(group, adapter_.dtype);
    }
  }

  Problem problem_;
  DeviceInfo device_;
  ScratchCarver carver_;
  StagedAdapter adapter_;
  Choice choice_;
  void* layer_scratch_ = nullptr;
};

}  // namespace

std::size_t scratch_bytes(const AdaptedLinearArgs& args) {
  return Route(args, nullptr).scratch_bytes();
}

std::size_t max_scratch_bytes(const AdaptedLinearArgs& args) {
  return Route(args, nullptr).max_scratch_bytes(args.layer.kernel);
}

void linear(const AdaptedLinearArgs& args, Scratch scratch, Stream stream) {
  const CallScratch memory(kCheck, scratch, scratch_bytes(args));
  memory.check_apart(describe(args.layer));
  for (const auto& [width, factors] : args.slices) {
    if (!factors) continue;
    memory.check_apart("the adapter's a", factors->a);
    memory.check_apart("the adapter's b", factors->b);
  }
  Route(args, memory.aligned()).run(stream);
}

}  // namespace linfuse
