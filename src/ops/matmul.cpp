// `matmul`.
#include "linfuse/matmul.h"

#include <algorithm>

#include "ops/describe.h"
#include "ops/plan_state.h"
#include "strided/map.h"
#include "strided/staging.h"

namespace linfuse {
namespace {

void check_tensors_apart(const MatmulProblem& problem, const CallScratch& scratch) {
  scratch.check_apart("out", problem.out);
  scratch.check_apart("a", problem.a);
  scratch.check_apart("b", problem.b);
  scratch.check_apart("bias", problem.bias);
  scratch.check_apart("scale_a", problem.scale_a);
  scratch.check_apart("scale_b", problem.scale_b);
}

class MatmulCall final : public ListedCall<MatmulProblem> {
 public:
  MatmulCall(const MatmulProblem& problem, std::string_view forced)
      : ListedCall(kCheckMatmul, problem, forced) {}

 private:
  void check_apart(const CallScratch& scratch) const override {
    check_tensors_apart(problem(), scratch);
  }
  void launch(void* scratch, Stream stream) const override {
    run_kernel(problem(), scratch, stream);
  }
};

/// An int8 product whose sums may pass int32, as runs of K that are added up in int64. The listed
/// call is the first run, which stands for all but the last.
class LongSumsCall final : public ListedCall<MatmulProblem> {
 public:
  LongSumsCall(const MatmulProblem& whole, std::string_view forced)
      : ListedCall(kCheckMatmul, run_of(whole, 0, Sums(whole, nullptr)), forced),
        whole_(whole),
        last_first_((whole.k() - 1) / kRun * kRun),
        last_(choose(kCheckMatmul, run_of(whole, last_first_, Sums(whole, nullptr)), device(),
                     forced)) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return ScratchCarver::with_slack(Sums(whole_, nullptr).carver.bytes()) +
           std::max(ListedCall::scratch_bytes(), last_.scratch_bytes);
  }

 private:
  static constexpr std::int64_t kRun = kInt32Products / 2;

  struct Sums {
    Sums(const MatmulProblem& whole, void* scratch)
        : carver(scratch),
          total(staging::Block(carver, whole.out, DType::kInt64).view()),
          of_run(staging::Block(carver, whole.out, DType::kInt32).view()),
          rest(carver.take<std::byte>(0)) {}

    ScratchCarver carver;
    TensorView total;
    TensorView of_run;
    void* rest;
  };

  static MatmulProblem run_of(const MatmulProblem& whole, std::int64_t first, const Sums& sums) {
    return {.device = whole.device,
            .a = column_range(whole.a, first, kRun),
            .b = column_range(whole.b, first, kRun),
            .out = sums.of_run};
  }

  void check_apart(const CallScratch& scratch) const override {
    check_tensors_apart(whole_, scratch);
  }

  void launch(void* scratch, Stream stream) const override {
    const Sums sums(whole_, scratch);
    for (std::int64_t first = 0; first <= last_first_; first += kRun) {
      const MatmulProblem run = run_of(whole_, first, sums);
      if (first < last_first_) {
        run_kernel(run, sums.rest, stream);
      } else {
        last_.kernel->run(run, device(), last_.tiling, sums.rest, stream);
      }
      elementwise::run(
          {.out = sums.total, .in = sums.of_run, .addend = first > 0 ? sums.total : TensorView()},
          stream);
    }
    staging::finish(whole_, sums.total, stream);
  }

  MatmulProblem whole_;
  std::int64_t last_first_;
  ChoiceOf<MatmulProblem> last_;
};

std::shared_ptr<const Plan::State> call_of(const MatmulProblem& problem, std::string_view forced) {
  if (problem.a.dtype == DType::kInt8 && problem.k() >= kInt32Products && !problem.empty()) {
    return std::make_shared<LongSumsCall>(problem, forced);
  }
  return std::make_shared<MatmulCall>(problem, forced);
}

}  // namespace

Plan::Plan(const MatmulArgs& args) : state_(call_of(describe(args), args.kernel)) {}

void matmul(const MatmulArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

std::size_t scratch_bytes(const MatmulArgs& args) { return Plan(args).scratch_bytes(); }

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

Explanation explain(const MatmulArgs& args) { return Plan(args).explain(); }

}  // namespace linfuse
