#include "cpu/norm.h"

#include <omp.h>

#include <array>
#include <cmath>

#include "core/backend.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cpp"
#include <hwy/foreach_target.h>  // compiles this file once per target

#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace linfuse::cpu::HWY_NAMESPACE {
namespace {

/// Adds the residual on the way, if there is one.
template <class Element>
float sum_of_squares(const Problem& problem, std::int64_t token) {
  const NormData& norm = problem.norm;
  const auto row_of = [&](const Rows& rows) { return reinterpret_cast<Element*>(rows.row(token)); };
  Vec squares = zeros();
  for (std::int64_t k = 0; k < problem.k; k += kLanes) {
    const std::int64_t left = problem.k - k;
    Vec value = load_first(row_of(problem.x) + k, left);
    if (norm.sum.data != nullptr) {
      store_first(value + load_first(row_of(norm.residual) + k, left), row_of(norm.sum) + k, left);
      value = load_first(row_of(norm.sum) + k, left);
    }
    squares = hn::MulAdd(value, value, squares);
  }
  return hn::GetLane(hn::SumOfLanes(Floats(), squares));
}

void normalise(const Problem& problem, std::int64_t token, const Rows& normed) {
  constexpr std::int64_t kStretch = 512;
  const NormData& norm = problem.norm;
  with_element(problem.x.dtype, [&]<class Element>() HWY_ATTR {
    const float mean = sum_of_squares<Element>(problem, token) / static_cast<float>(problem.k);
    const Vec factor = splat(1.0F / std::sqrt(mean + norm.eps));
    const Rows& source = norm.sum.data != nullptr ? norm.sum : problem.x;
    const auto* from = reinterpret_cast<const Element*>(source.row(token));
    auto* to = reinterpret_cast<Element*>(normed.row(token));
    HWY_ALIGN std::array<float, kStretch> weights;
    for (std::int64_t first = 0; first < problem.k; first += kStretch) {
      const Range inputs = Range{0, problem.k}.piece(first, kStretch);
      widen(norm.weight, 0, inputs, weights.data());
      for (std::int64_t k = first; k < inputs.end; k += kLanes) {
        const Vec weighted = load_first(from + k, problem.k - k) * load(&weights[k - first]);
        store_first(weighted * factor, to + k, problem.k - k);
      }
    }
  });
}

}  // namespace
}  // namespace linfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace linfuse::cpu {

HWY_EXPORT(normalise);

namespace {

void normalise_all(const Problem& problem, const Rows& normed, int threads) {
  constexpr std::int64_t kWorthThreads = 1 << 15;
#pragma omp parallel for schedule(static) \
    num_threads(threads) if (problem.tokens * problem.k >= kWorthThreads)
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    HWY_DYNAMIC_DISPATCH(normalise)(problem, token, normed);
  }
}

}  // namespace

void run(const Normalization& job) {
  normalise_all(job.problem, job.problem.out, omp_get_max_threads());
}

NormedInputs::NormedInputs(const Problem& problem, ScratchCarver& carver) {
  if (!problem.has_norm()) return;
  rows_ = {nullptr, round_up(problem.k, kMaxLanes), problem.x.dtype};
  rows_.data = carver.take<std::byte>(problem.tokens * rows_.stride_bytes());
}

Problem NormedInputs::fill(Problem problem, int threads) const {
  if (!problem.has_norm()) return problem;
  normalise_all(problem, rows_, threads);
  problem.x = rows_;
  problem.norm = {};
  return problem;
}

}  // namespace linfuse::cpu
#endif
