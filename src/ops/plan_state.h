// What every kind of call gives a Plan, and the one way in which all are run.
#pragma once

#include <string>

#include "core/matmul_problem.h"
#include "core/moe_problem.h"
#include "dispatch/planner.h"
#include "ops/call_scratch.h"

namespace linfuse {

class Plan::State {
 public:
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  virtual ~State() = default;

  [[nodiscard]] virtual std::string_view kernel() const = 0;
  [[nodiscard]] virtual std::size_t scratch_bytes() const = 0;
  [[nodiscard]] Explanation explain() const;
  /// Checks the scratch, and launches where a profiler and the log of plans can see it.
  void run(Scratch scratch, Stream stream) const;

 protected:
  explicit State(const Check& check) : check_(check) {}

  [[nodiscard]] const Check& check() const { return check_; }

 private:
  [[nodiscard]] virtual bool empty() const = 0;
  /// The device, types and sizes, for the log.
  [[nodiscard]] virtual std::string problem_text() const = 0;
  [[nodiscard]] virtual std::string choices_text() const { return {}; }
  [[nodiscard]] virtual std::vector<Explanation::Rejection> rejected() const { return {}; }
  virtual void check_apart(const CallScratch& scratch) const = 0;
  /// `scratch` is aligned for a ScratchCarver.
  virtual void launch(void* scratch, Stream stream) const = 0;

  Check check_;
};

std::string text_of(const Problem& problem);
std::string text_of(const MatmulProblem& problem);
std::string text_of(const MoeProblem& problem);

/// A call whose kernel the planner chooses from a list.
template <class P>
class ListedCall : public Plan::State {
 public:
  [[nodiscard]] std::string_view kernel() const override { return choice_.kernel->name; }
  [[nodiscard]] std::size_t scratch_bytes() const override { return choice_.scratch_bytes; }

 protected:
  ListedCall(const Check& check, const P& problem, std::string_view forced)
      : State(check),
        problem_(problem),
        device_(query_device(problem.device)),
        choice_(choose(check, problem_, device_, forced)) {}

  [[nodiscard]] const P& problem() const { return problem_; }
  [[nodiscard]] const DeviceInfo& device() const { return device_; }

  /// `problem` is the planned one, but for its addresses.
  void run_kernel(const P& problem, void* scratch, Stream stream) const {
    choice_.kernel->run(problem, device_, choice_.tiling, scratch, stream);
  }

 private:
  [[nodiscard]] bool empty() const override { return problem_.empty(); }
  [[nodiscard]] std::string problem_text() const override { return text_of(problem_); }

  [[nodiscard]] std::string choices_text() const override {
    std::string text = tiling_text(choice_.tiling);
    const auto falls_back = choice_.kernel->falls_back;
    if (falls_back == nullptr || empty() || !falls_back(problem_, device_, choice_.tiling))
      return text;
    return concat(text, text.empty() ? "" : " ", "product=reference");
  }

  [[nodiscard]] std::vector<Explanation::Rejection> rejected() const override {
    return rejections(problem_, device_, *choice_.kernel);
  }

  P problem_;
  DeviceInfo device_;
  ChoiceOf<P> choice_;
};

}  // namespace linfuse
