#include "linfuse/moe.h"

#include "adapters/table_lock.h"
#include "ops/describe.h"
#include "ops/host_ids.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

void check_experts_on_host(const MoeProblem& problem) {
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    for (int choice = 0; choice < problem.choices; ++choice) {
      const std::int64_t expert = problem.expert(token, choice);
      if (expert < problem.experts) continue;
      kCheckMoe.fail("expert_ids is ", expert, " for token ", token, ", expected 0 to ",
                     problem.experts - 1, ", or a negative id for no expert");
    }
  }
}

class MoeCall final : public ListedCall<MoeProblem> {
 public:
  explicit MoeCall(const MoeArgs& args) : ListedCall(kCheckMoe, describe(args), args.kernel) {}

 private:
  void check_apart(const CallScratch& scratch) const override {
    scratch.check_apart("out", {problem().out, problem().tokens, problem().down.n});
    for_each_input(problem(), [&](std::string_view name, const Footprint& input) {
      scratch.check_apart(name, input);
    });
  }

  void launch(void* scratch, Stream stream) const override {
    const MoeProblem& p = problem();
    const auto reading = lock_to_read(p.up.adapters.table, p.down.adapters.table);
    if (device().type == DeviceType::kCpu) {
      check_experts_on_host(p);
      for (const Problem* layer : {&p.up, &p.down}) {
        if (!layer->has_adapters()) continue;
        check_ids_on_host(check(), *layer, p.experts,
                          layer == &p.up ? " for gate_up" : " for down");
      }
    }
    run_kernel(p, scratch, stream);
  }
};

}  // namespace

Plan::Plan(const MoeArgs& args) : state_(std::make_shared<MoeCall>(args)) {}

void moe(const MoeArgs& args, Scratch scratch, Stream stream) { Plan(args).run(scratch, stream); }

std::size_t max_scratch_bytes(const MoeArgs& args) {
  const MoeProblem problem = describe(args);
  return max_scratch_bytes(kCheckMoe, problem, query_device(problem.device), args.kernel);
}

Explanation explain(const MoeArgs& args) { return Plan(args).explain(); }

}  // namespace linfuse
