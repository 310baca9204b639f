#include <cstdio>
#include <cstdlib>

#include "core/profiler_range.h"
#include "formats/format_info.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

bool logs_plans() {
  static const bool wanted = [] {
    const char* value = std::getenv("LINFUSE_LOG_PLANS");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return wanted;
}

}  // namespace

std::string text_of(const Problem& p) {
  std::string text = concat(p.device, ' ', p.x.dtype, " tokens=", p.tokens, " k=", p.k, " n=", p.n);
  if (p.has_base()) text += concat(" weight=", p.weight.format);
  if (p.weight.grouped()) text += concat(" group_size=", p.weight.group_size);
  if (p.has_adapters()) text += concat(" max_rank=", p.adapters.max_rank);
  if (p.has_norm()) text += " norm";
  if (p.batch_invariant) text += " batch_invariant";
  return text;
}

std::string text_of(const MatmulProblem& p) {
  return concat(p.device, ' ', p.a.dtype, " batch=", p.out.elements() / (p.m() * p.n()),
                " m=", p.m(), " k=", p.k(), " n=", p.n());
}

std::string text_of(const MoeProblem& p) {
  return concat(text_of(p.up), " experts=", p.experts, " choices=", p.choices);
}

Explanation Plan::State::explain() const {
  return {std::string(kernel()), choices_text(), scratch_bytes(), rejected()};
}

void Plan::State::run(Scratch scratch, Stream stream) const {
  const CallScratch memory(check_, scratch, scratch_bytes());
  if (empty()) return;
  if (scratch_bytes() > 0) check_apart(memory);
  if (logs_plans()) {
    const std::string choices = choices_text();
    // One write, so that the lines of several threads stay whole.
    const std::string line =
        concat("linfuse: ", check_.operation(), ' ', problem_text(), " -> ", kernel(), ' ', choices,
               choices.empty() ? "" : " ", "scratch_bytes=", scratch_bytes(), '\n');
    std::fputs(line.c_str(), stderr);
  }
  const ProfilerRange range(check_.operation(), kernel());
  launch(memory.aligned(), stream);
}

std::string_view Plan::kernel() const { return state_->kernel(); }

std::size_t Plan::scratch_bytes() const { return state_->scratch_bytes(); }

Explanation Plan::explain() const { return state_->explain(); }

void Plan::run(Scratch scratch, Stream stream) const { state_->run(scratch, stream); }

}  // namespace linfuse
