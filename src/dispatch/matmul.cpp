// The public matmul: describe, plan, run.
#include "linfuse/matmul.h"

#include "dispatch/launch.h"
#include "matmul/problem.h"

namespace linfuse {

void matmul(const MatmulArgs& args, Scratch scratch, Stream stream) {
  const MatmulProblem problem = describe(args);
  const DeviceInfo device = query_device(problem.device);
  const auto choice = choose(kCheckMatmul, problem, device, args.kernel);
  void* memory = usable_scratch(kCheckMatmul, scratch, choice.scratch_bytes);
  if (!problem.empty()) launch(kCheckMatmul, choice, problem, device, memory, stream);
}

std::size_t scratch_bytes(const MatmulArgs& args) {
  const MatmulProblem problem = describe(args);
  return choose(kCheckMatmul, problem, query_device(problem.device), args.kernel).scratch_bytes;
}

Explanation explain(const MatmulArgs& args) {
  const MatmulProblem problem = describe(args);
  return explain(kCheckMatmul, problem, query_device(problem.device), args.kernel);
}

}  // namespace linfuse
