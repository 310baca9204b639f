// The public calls: describe, plan, run.
#include "linfuse/linear.h"

#include "core/describe.h"
#include "dispatch/launch.h"
#include "lora/pool_table.h"

namespace linfuse {
namespace {

/// Only the CPU can look at ids without waiting for a device.
void check_ids_on_host(const Check& check, const Problem& problem) {
  const AdapterData& adapters = problem.adapters;
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    const std::int64_t id = adapters.id(token);
    if (id < 0 || is_loaded(adapters, id)) continue;
    check.fail("adapter_ids is ", id, " for token ", token, ", which is ",
               id < adapters.slots ? "an empty slot"
                                   : concat("past the pool's ", adapters.slots, " slots"),
               "; expected a loaded slot, or a negative id for no adapter");
  }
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
  void* memory = usable_scratch(check, scratch, choice.scratch_bytes);
  if (problem.empty()) return;
  if (problem.has_adapters() && device.type == DeviceType::kCpu) check_ids_on_host(check, problem);
  launch(check, choice, problem, device, memory, stream);
}

void linear(const LinearArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

void add_lora(const AddLoraArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

Explanation explain(const LinearArgs& args) { return explain_call(kCheckLinear, args); }

Explanation explain(const AddLoraArgs& args) { return explain_call(kCheckAddLora, args); }

}  // namespace linfuse
