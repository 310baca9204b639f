// An embedding's adapters.
#include "adapters/embedding.h"
#include "adapters/table_lock.h"
#include "core/backend.h"
#include "ops/describe.h"
#include "ops/host_ids.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

void run_on_cpu(const EmbeddingLora& job) {
  const Problem& problem = job.problem;
  check_ids_on_host(kCheckEmbeddingLora, problem);
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    if (problem.adapters.id(token) < 0) continue;
    kCheckEmbeddingLora.range("a token", job.input_of(token), 0, problem.k - 1);
  }
#pragma omp parallel for collapse(2) schedule(static)
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    for (std::int64_t column = 0; column < problem.n; ++column) job.add(token, column);
  }
}

class EmbeddingCall final : public Plan::State {
 public:
  explicit EmbeddingCall(const EmbeddingLoraArgs& args)
      : State(kCheckEmbeddingLora), job_{describe(args)} {}

  [[nodiscard]] std::string_view kernel() const override {
    return on_cpu() ? "cpu_embedding" : "cuda_embedding";
  }
  [[nodiscard]] std::size_t scratch_bytes() const override { return 0; }

 private:
  [[nodiscard]] bool on_cpu() const { return job_.problem.device.type == DeviceType::kCpu; }
  [[nodiscard]] bool empty() const override { return job_.problem.empty(); }
  [[nodiscard]] std::string problem_text() const override { return text_of(job_.problem); }
  void check_apart(const CallScratch& /*scratch*/) const override {}

  void launch(void* /*scratch*/, Stream stream) const override {
    const auto reading = lock_to_read(job_.problem.adapters.table);
    if (on_cpu()) {
      run_on_cpu(job_);
    } else {
      cuda::run(job_, stream);
    }
  }

  EmbeddingLora job_;
};

}  // namespace

Plan::Plan(const EmbeddingLoraArgs& args) : state_(std::make_shared<EmbeddingCall>(args)) {}

void add_embedding_lora(const EmbeddingLoraArgs& args, Stream stream) {
  Plan(args).run({}, stream);
}

}  // namespace linfuse
