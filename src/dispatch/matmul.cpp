// The public matmul: describe, plan, run.
#include "linfuse/matmul.h"

#include <algorithm>

#include "core/call_scratch.h"
#include "dispatch/launch.h"
#include "elementwise/map.h"
#include "matmul/problem.h"
#include "matmul/staging.h"

namespace linfuse {
namespace {

bool has_long_sums(const MatmulProblem& problem) {
  return problem.a.dtype == DType::kInt8 && problem.k() >= kInt32Products && !problem.empty();
}

/// An int8 product whose sums may pass int32, as runs of K that are added up in int64.
class LongSums {
 public:
  LongSums(const MatmulProblem& problem, const DeviceInfo& device, std::string_view kernel,
           void* scratch)
      : problem_(problem),
        device_(device),
        carver_(scratch),
        totals_(staging::Block(carver_, problem.out, DType::kInt64).view()),
        sums_(staging::Block(carver_, problem.out, DType::kInt32).view()),
        last_first_((problem.k() - 1) / kRun * kRun),
        full_(choose(kCheckMatmul, run_from(0), device, kernel)),
        last_(choose(kCheckMatmul, run_from(last_first_), device, kernel)),
        run_scratch_(carver_.take<std::byte>(
            static_cast<std::int64_t>(std::max(full_.scratch_bytes, last_.scratch_bytes)))) {}

  [[nodiscard]] std::size_t scratch_bytes() const {
    return carver_.bytes() + ScratchCarver::kAlignment;
  }

  [[nodiscard]] MatmulProblem run_from(std::int64_t first) const {
    return {.device = problem_.device,
            .a = column_range(problem_.a, first, kRun),
            .b = column_range(problem_.b, first, kRun),
            .out = sums_};
  }

  void run(Stream stream) const {
    for (std::int64_t first = 0; first <= last_first_; first += kRun) {
      launch(kCheckMatmul, first < last_first_ ? full_ : last_, run_from(first), device_,
             run_scratch_, stream);
      elementwise::run({.out = totals_, .in = sums_, .addend = first > 0 ? totals_ : TensorView()},
                       stream);
    }
    staging::finish(problem_, totals_, stream);
  }

 private:
  static constexpr std::int64_t kRun = kInt32Products / 2;

  const MatmulProblem& problem_;
  const DeviceInfo& device_;
  ScratchCarver carver_;
  TensorView totals_;
  TensorView sums_;
  std::int64_t last_first_;
  ChoiceOf<MatmulProblem> full_;
  ChoiceOf<MatmulProblem> last_;
  void* run_scratch_;
};

void* checked_scratch(const MatmulArgs& args, Scratch scratch, std::size_t bytes) {
  const CallScratch memory(kCheckMatmul, scratch, bytes);
  memory.check_apart("out", args.out);
  memory.check_apart("a", args.a);
  memory.check_apart("b", args.b);
  memory.check_apart("bias", args.bias);
  memory.check_apart("scale_a", args.scale_a);
  memory.check_apart("scale_b", args.scale_b);
  return memory.aligned();
}

}  // namespace

void matmul(const MatmulArgs& args, Scratch scratch, Stream stream) {
  const MatmulProblem problem = describe(args);
  const DeviceInfo device = query_device(problem.device);
  if (has_long_sums(problem)) {
    void* memory = checked_scratch(args, scratch, scratch_bytes(args));
    LongSums(problem, device, args.kernel, memory).run(stream);
    return;
  }
  const auto choice = choose(kCheckMatmul, problem, device, args.kernel);
  void* memory = checked_scratch(args, scratch, choice.scratch_bytes);
  if (!problem.empty()) launch(kCheckMatmul, choice, problem, device, memory, stream);
}

std::size_t scratch_bytes(const MatmulArgs& args) {
  const MatmulProblem problem = describe(args);
  const DeviceInfo device = query_device(problem.device);
  return has_long_sums(problem) ? LongSums(problem, device, args.kernel, nullptr).scratch_bytes()
                                : choose(kCheckMatmul, problem, device, args.kernel).scratch_bytes;
}

std::size_t max_scratch_bytes(const MatmulArgs& args) {
  std::size_t most = scratch_bytes(args);
  if (args.a.axes == 1) return most;
  MatmulArgs fewer = args;
  for (std::int64_t rows = row_count(args.a) - 1; rows > 0; --rows) {
    fewer.a.sizes[args.a.axes - 2] = rows;
    fewer.out.sizes[args.out.axes - (args.b.axes == 1 ? 1 : 2)] = rows;
    if (fewer.scale_a && fewer.scale_a->axes >= 2 && row_count(*fewer.scale_a) > 1) {
      fewer.scale_a->sizes[fewer.scale_a->axes - 2] = rows;
    }
    most = std::max(most, scratch_bytes(fewer));
  }
  return most;
}

Explanation explain(const MatmulArgs& args) {
  const MatmulProblem problem = describe(args);
  const DeviceInfo device = query_device(problem.device);
  if (!has_long_sums(problem)) return explain(kCheckMatmul, problem, device, args.kernel);
  const LongSums sums(problem, device, args.kernel, nullptr);
  Explanation explanation = explain(kCheckMatmul, sums.run_from(0), device, args.kernel);
  explanation.scratch_bytes = sums.scratch_bytes();
  return explanation;
}

}  // namespace linfuse
