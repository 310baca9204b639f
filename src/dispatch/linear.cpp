// The public calls: describe, plan, run.
#include "linfuse/linear.h"

#include "core/call_scratch.h"
#include "core/describe.h"
#include "dispatch/launch.h"
#include "lora/host_ids.h"
#include "lora/table_lock.h"

namespace linfuse {
namespace {

template <class Args>
std::size_t max_scratch_of(const Check& check, const Args& args) {
  const Problem problem = describe(args);
  return max_scratch_bytes(check, problem, query_device(problem.device), args.kernel);
}

template <class Args>
Explanation explain_call(const Check& check, const Args& args) {
  const Problem problem = describe(args);
  return explain(check, problem, query_device(problem.device), args.kernel);
}

}  // namespace

struct Plan::State {
  template <class Args>
  State(const Check& check, const Args& args)
      : check(check),
        problem(describe(args)),
        device(query_device(problem.device)),
        choice(choose(check, problem, device, args.kernel)) {}

  Check check;
  Problem problem;
  DeviceInfo device;
  Choice choice;
};

Plan::Plan(const LinearArgs& args) : state_(std::make_shared<State>(kCheckLinear, args)) {}

Plan::Plan(const AddLoraArgs& args) : state_(std::make_shared<State>(kCheckAddLora, args)) {}

std::string_view Plan::kernel() const { return state_->choice.kernel->name; }

std::size_t Plan::scratch_bytes() const { return state_->choice.scratch_bytes; }

void Plan::run(Scratch scratch, Stream stream) const {
  const auto& [check, problem, device, choice] = *state_;
  const CallScratch memory(check, scratch, choice.scratch_bytes);
  memory.check_apart(problem);
  if (problem.empty()) return;
  const auto reading = lock_to_read(problem.adapters.table);
  if (problem.has_adapters() && device.type == DeviceType::kCpu) check_ids_on_host(check, problem);
  launch(check, choice, problem, device, memory.aligned(), stream);
}

void linear(const LinearArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

void add_lora(const AddLoraArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

std::size_t max_scratch_bytes(const LinearArgs& args) { return max_scratch_of(kCheckLinear, args); }

std::size_t max_scratch_bytes(const AddLoraArgs& args) {
  return max_scratch_of(kCheckAddLora, args);
}

Explanation explain(const LinearArgs& args) { return explain_call(kCheckLinear, args); }

Explanation explain(const AddLoraArgs& args) { return explain_call(kCheckAddLora, args); }

}  // namespace linfuse
