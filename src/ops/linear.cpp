// `linear` and `add_lora` on a pool's adapters.
#include "linfuse/linear.h"

#include "adapters/table_lock.h"
#include "ops/describe.h"
#include "ops/host_ids.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

class LayerCall final : public ListedCall<Problem> {
 public:
  template <class Args>
  LayerCall(const Check& check, const Args& args)
      : ListedCall(check, describe(args), args.kernel) {}

 private:
  void check_apart(const CallScratch& scratch) const override { scratch.check_apart(problem()); }

  void launch(void* scratch, Stream stream) const override {
    const auto reading = lock_to_read(problem().adapters.table);
    if (problem().has_adapters() && device().type == DeviceType::kCpu)
      check_ids_on_host(check(), problem());
    run_kernel(problem(), scratch, stream);
  }
};

template <class Args>
std::size_t max_scratch_of(const Check& check, const Args& args) {
  const Problem problem = describe(args);
  return max_scratch_bytes(check, problem, query_device(problem.device), args.kernel);
}

}  // namespace

Plan::Plan(const LinearArgs& args) : state_(std::make_shared<LayerCall>(kCheckLinear, args)) {}

Plan::Plan(const AddLoraArgs& args) : state_(std::make_shared<LayerCall>(kCheckAddLora, args)) {}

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

Explanation explain(const LinearArgs& args) { return Plan(args).explain(); }

Explanation explain(const AddLoraArgs& args) { return Plan(args).explain(); }

}  // namespace linfuse
