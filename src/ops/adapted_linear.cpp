// `linear` with an adapter in the caller's memory: stage it as a pool, then run the usual kernels.
#include <algorithm>
#include <cmath>

#include "adapters/staged_adapter.h"
#include "core/backend.h"
#include "core/scratch.h"
#include "linfuse/borrowed_lora.h"
#include "ops/describe.h"
#include "ops/plan_state.h"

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

using Slices = std::vector<AdaptedLinearArgs::Slice>;

/// With a pool of one slot if any slice has factors. Its addresses come with the scratch.
Problem describe_with_pool(const AdaptedLinearArgs& args) {
  Problem problem = describe(args.layer);
  if (problem.has_adapters()) kCheck.fail("got a pool, expected slices in its place");
  if (std::ranges::none_of(args.slices,
                           [](const auto& slice) { return slice.factors.has_value(); })) {
    return problem;
  }
  check_slices(args, problem);
  std::int64_t max_rank = 0;
  for (const auto& [width, factors] : args.slices) {
    if (factors) max_rank = std::max(max_rank, factors->a.sizes[0]);
  }
  problem.adapters = {.slices = static_cast<int>(args.slices.size()),
                      .slots = 1,
                      .max_rank = static_cast<int>(max_rank),
                      .ids = {nullptr, 0, DType::kInt32},
                      .staged = true};
  return problem;
}

StagedAdapter carve_adapter(const Problem& problem, const Slices& slices, ScratchCarver& carver) {
  StagedAdapter adapter{
      .device = problem.device, .dtype = problem.x.dtype, .slices = problem.adapters.slices};
  if (!problem.has_adapters()) return adapter;
  adapter.table = carver.take<std::byte>(static_cast<std::int64_t>(table_bytes(adapter.slices, 1)));
  adapter.id = carver.take<std::int32_t>(1);
  const auto carve_factor = [&](FactorCopy factor) {
    auto* const memory = carver.take<std::byte>(factor.layout.elements * size_of(adapter.dtype));
    factor.destination = memory;
    adapter.factors[adapter.factor_count++] = factor;
    return memory;
  };
  for (int index = 0; index < adapter.slices; ++index) {
    const auto& [width, factors] = slices[index];
    adapter.bounds[index + 1] = adapter.bounds[index] + width;
    adapter.entries[index] = {.rank = 0};
    if (!factors) continue;
    adapter.entries[index] = {.a = carve_factor(FactorCopy::of_a(factors->a)),
                              .b = carve_factor(FactorCopy::of_b(factors->b, problem.device.type)),
                              .rank = static_cast<std::int16_t>(factors->a.sizes[0]),
                              .scale = factors->scale};
  }
  return adapter;
}

std::size_t adapter_bytes(const Problem& problem, const Slices& slices) {
  ScratchCarver carver;
  carve_adapter(problem, slices, carver);
  return ScratchCarver::with_slack(carver.bytes());
}

void stage_on_cpu(const StagedAdapter& adapter) {
  adapter.write_routing();
  for (const auto& factor : std::span(adapter.factors, adapter.factor_count)) {
#pragma omp parallel for schedule(static)
    for (std::int64_t group = 0; group < factor.groups(); ++group)
      factor.write_group(group, adapter.dtype);
  }
}

class AdaptedCall final : public ListedCall<Problem> {
 public:
  explicit AdaptedCall(const AdaptedLinearArgs& args)
      : ListedCall(kCheck, describe_with_pool(args), args.layer.kernel),
        slices_(args.slices),
        adapter_bytes_(adapter_bytes(problem(), slices_)) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return adapter_bytes_ + ListedCall::scratch_bytes();
  }

 private:
  void check_apart(const CallScratch& scratch) const override {
    scratch.check_apart(problem());
    for (const auto& [width, factors] : slices_) {
      if (!factors) continue;
      scratch.check_apart("the adapter's a", factors->a);
      scratch.check_apart("the adapter's b", factors->b);
    }
  }

  void launch(void* scratch, Stream stream) const override {
    ScratchCarver carver(scratch);
    const StagedAdapter adapter = carve_adapter(problem(), slices_, carver);
    Problem layer = problem();
    layer.adapters.table = adapter.table;
    layer.adapters.ids.data = adapter.id;
    if (layer.has_adapters() && device().type == DeviceType::kCuda) cuda::run(adapter, stream);
    if (layer.has_adapters() && device().type == DeviceType::kCpu) stage_on_cpu(adapter);
    run_kernel(layer, carver.take<std::byte>(0), stream);
  }

  Slices slices_;
  std::size_t adapter_bytes_;
};

}  // namespace

Plan::Plan(const AdaptedLinearArgs& args) : state_(std::make_shared<AdaptedCall>(args)) {}

std::size_t scratch_bytes(const AdaptedLinearArgs& args) { return Plan(args).scratch_bytes(); }

std::size_t max_scratch_bytes(const AdaptedLinearArgs& args) {
  const Problem problem = describe_with_pool(args);
  return adapter_bytes(problem, args.slices) +
         max_scratch_bytes(kCheck, problem, query_device(problem.device), args.layer.kernel);
}

void linear(const AdaptedLinearArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

}  // namespace linfuse
