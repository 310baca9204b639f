#include "dispatch/launch.h"

#include <cstdio>
#include <cstdlib>

#include "core/describe_weight.h"
#include "core/profiler_range.h"
#include "matmul/problem.h"

namespace linfuse {
namespace {

bool logs_plans() {
  static const bool wanted = [] {
    const char* value = std::getenv("LINFUSE_LOG_PLANS");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return wanted;
}

std::string problem_text(const Problem& p) {
  std::string text = concat(p.x.dtype, " tokens=", p.tokens, " k=", p.k, " n=", p.n);
  if (p.has_base()) text += concat(" weight=", p.weight.format);
  if (p.weight.grouped()) text += concat(" group_size=", p.weight.group_size);
  if (p.has_adapters()) text += concat(" max_rank=", p.adapters.max_rank);
  return text;
}

std::string problem_text(const MatmulProblem& p) {
  return concat(p.a.dtype, " batch=", p.out.elements() / (p.m() * p.n()), " m=", p.m(),
                " k=", p.k(), " n=", p.n());
}

}  // namespace

template <class P>
void launch(const Check& check, const ChoiceOf<P>& choice, const P& problem,
            const DeviceInfo& device, void* scratch, Stream stream) {
  if (logs_plans()) {
    const std::string tiling = tiling_text(choice.tiling);
    // One write, so that the lines of several threads stay whole.
    const std::string line =
        concat("linfuse: ", check.operation(), ' ', problem.device, ' ', problem_text(problem),
               " -> ", choice.kernel->name, ' ', tiling, tiling.empty() ? "" : " ",
               "scratch_bytes=", choice.scratch_bytes, '\n');
    std::fputs(line.c_str(), stderr);
  }
  const ProfilerRange range(check.operation(), choice.kernel->name);
  choice.kernel->run(problem, device, choice.tiling, scratch, stream);
}

template void launch(const Check&, const Choice&, const Problem&, const DeviceInfo&, void*, Stream);
template void launch(const Check&, const ChoiceOf<MatmulProblem>&, const MatmulProblem&,
                     const DeviceInfo&, void*, Stream);

}  // namespace linfuse
