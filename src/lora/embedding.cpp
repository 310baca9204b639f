#include "lora/embedding.h"

#include "core/describe.h"
#include "core/profiler_range.h"
#include "lora/host_ids.h"
#include "lora/table_lock.h"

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

}  // namespace

void add_lora(const EmbeddingLoraArgs& args, Stream stream) {
  const ProfilerRange range("add_embedding_lora");
  const EmbeddingLora job{describe(args)};
  if (job.problem.empty()) return;
  const auto reading = lock_to_read(job.problem.adapters.table);
  if (job.problem.device.type == DeviceType::kCpu) {
    run_on_cpu(job);
  } else {
    run_on_cuda(job, stream);
  }
}

}  // namespace linfuse
