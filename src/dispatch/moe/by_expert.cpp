// Experts on the CPU. The pairs are sorted by expert, and each block of one expert's pairs goes
// through two calls of a layer kernel, on all threads. A token's sum runs in the experts' order.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/scratch.h"
#include "cpu/kernels.h"
#include "cpu/tile.h"
#include "dispatch/moe/kernels.h"
#include "dispatch/planner.h"

namespace linfuse::cpu {
namespace {

constexpr std::int64_t kBlockPairs = kMaxTileTokens;
/// Sums of fewer values are not worth a second thread.
constexpr std::int64_t kParallelValues = 1 << 15;

using Chooser = Choice (*)(const Problem&, const DeviceInfo&);

Choice reference_choice(const Problem& layer, const DeviceInfo& device) {
  const Offer offer = kReference.offer(layer, device);
  return {&kReference, offer.tiling, offer.scratch_bytes};
}

class ExpertBlocks {
 public:
  ExpertBlocks(const MoeProblem& problem, const DeviceInfo& device, Chooser choose, void* scratch)
      : problem_(problem), device_(device), choose_(choose), carver_(scratch) {
    const std::int64_t pairs = block_pairs();
    const auto take_rows = [&](std::int64_t rows, std::int64_t columns, DType dtype) {
      return Rows{carver_.take<std::byte>(rows * columns * size_of(dtype)), columns, dtype};
    };
    ends_ = carver_.take<std::int64_t>(problem.experts + 1);
    order_ = carver_.take<std::int64_t>(problem.pairs());
    slots_ = take_rows(pairs, 1, DType::kInt32);
    inputs_ = take_rows(pairs, problem.up.k, problem.up.x.dtype);
    hidden_ = take_rows(pairs, problem.down.k, problem.up.x.dtype);
    outputs_ = take_rows(pairs, problem.down.n, DType::kFloat32);
    sums_ = take_rows(problem.tokens, problem.down.n, DType::kFloat32);
    layer_scratch_ = carver_.take<std::byte>(0);
  }

  [[nodiscard]] std::size_t scratch_bytes() const {
    std::size_t most = 0;
    for (std::int64_t pairs = 1; pairs <= block_pairs(); ++pairs) {
      for (const Problem& layer : {up(0, pairs), down(0, pairs)}) {
        most = std::max(most, choose_(layer, device_).scratch_bytes);
      }
    }
    return carver_.bytes() + most;
  }

  void run() const {
    sort();
    std::memset(sums_.data, 0, problem_.tokens * sums_.stride_bytes());
    for (int expert = 0; expert < problem_.experts; ++expert) {
      const Range pairs{expert > 0 ? ends_[expert - 1] : 0, ends_[expert]};
      if (pairs.size() == 0) continue;
      const std::int64_t each = ceil_div(pairs.size(), ceil_div(pairs.size(), kBlockPairs));
      for (std::int64_t first = pairs.begin; first < pairs.end; first += each) {
        run_block(expert, std::span(order_ + first, pairs.piece(first, each).size()));
      }
    }
    write_out();
  }

 private:
  [[nodiscard]] std::int64_t block_pairs() const { return std::min(problem_.pairs(), kBlockPairs); }

  [[nodiscard]] Problem layer(const Problem& all, int expert, std::int64_t pairs, const Rows& x,
                              const Rows& out) const {
    Problem one = of_expert(all, expert);
    one.tokens = pairs;
    one.x = x;
    one.out = out;
    one.adapters.ids = slots_;
    return one;
  }

  [[nodiscard]] Problem up(int expert, std::int64_t pairs) const {
    return layer(problem_.up, expert, pairs, inputs_, hidden_);
  }
  [[nodiscard]] Problem down(int expert, std::int64_t pairs) const {
    return layer(problem_.down, expert, pairs, hidden_, outputs_);
  }

  /// Leaves each expert's pairs in their own order, up to its entry of `ends_`.
  void sort() const {
    const auto for_each_pair = [&](const auto& visit) {
      for (std::int64_t token = 0; token < problem_.tokens; ++token) {
        for (int choice = 0; choice < problem_.choices; ++choice) {
          const std::int64_t expert = problem_.expert(token, choice);
          if (expert >= 0) visit(expert, token * problem_.choices + choice);
        }
      }
    };
    std::fill_n(ends_, problem_.experts + 1, 0);
    for_each_pair([&](std::int64_t expert, std::int64_t /*pair*/) { ++ends_[expert + 1]; });
    std::partial_sum(ends_, ends_ + problem_.experts, ends_);
    for_each_pair([&](std::int64_t expert, std::int64_t pair) { order_[ends_[expert]++] = pair; });
  }

  void run_block(int expert, std::span<const std::int64_t> pairs) const {
    const std::int64_t count = std::ssize(pairs);
    for (std::int64_t row = 0; row < count && problem_.up.k > 0; ++row) {
      std::memcpy(inputs_.row(row), problem_.up.x.row(pairs[row] / problem_.choices),
                  inputs_.stride_bytes());
    }
    run_layer(problem_.up, up(expert, count), expert, pairs);
    run_layer(problem_.down, down(expert, count), expert, pairs);
    add_outputs(pairs);
  }

  void run_layer(const Problem& all, const Problem& one, int expert,
                 std::span<const std::int64_t> pairs) const {
    if (one.empty()) return;
    std::ranges::transform(pairs, static_cast<std::int32_t*>(slots_.data), [&](std::int64_t pair) {
      return problem_.slot(all, pair / problem_.choices, expert);
    });
    const Choice choice = choose_(one, device_);
    choice.kernel->run(one, device_, choice.tiling, layer_scratch_, nullptr);
  }

  /// Threads share out the columns, since a token may choose one expert twice.
  void add_outputs(std::span<const std::int64_t> pairs) const {
    constexpr std::int64_t kColumns = 256;
    const Range all{0, problem_.down.n};
#pragma omp parallel for schedule(static) num_threads(threads_for(std::ssize(pairs)))
    for (std::int64_t first = 0; first < all.end; first += kColumns) {
      const Range columns = all.piece(first, kColumns);
      for (std::int64_t row = 0; row < std::ssize(pairs); ++row) {
        const std::int64_t token = pairs[row] / problem_.choices;
        const float weight = problem_.expert_weights.load(token, pairs[row] % problem_.choices);
        const auto* output = reinterpret_cast<const float*>(outputs_.row(row));
        auto* sum = reinterpret_cast<float*>(sums_.row(token));
#pragma omp simd
        for (std::int64_t i = columns.begin; i < columns.end; ++i) sum[i] += weight * output[i];
      }
    }
  }

  void write_out() const {
#pragma omp parallel for schedule(static) num_threads(threads_for(problem_.tokens))
    for (std::int64_t token = 0; token < problem_.tokens; ++token) {
      const Rows out = problem_.out;  // a local, which the stores cannot alias
      const std::span sums(reinterpret_cast<const float*>(sums_.row(token)), problem_.down.n);
      for (std::int64_t i = 0; i < std::ssize(sums); ++i) out.store(token, i, sums[i]);
    }
  }

  [[nodiscard]] int threads_for(std::int64_t rows) const {
    return rows * problem_.down.n < kParallelValues ? 1 : device_.processors;
  }

  const MoeProblem& problem_;
  const DeviceInfo& device_;
  Chooser choose_;
  ScratchCarver carver_;
  std::int64_t* ends_ = nullptr;
  std::int64_t* order_ = nullptr;
  Rows slots_;
  Rows inputs_;
  Rows hidden_;
  Rows outputs_;
  Rows sums_;
  void* layer_scratch_ = nullptr;  ///< the rest
};

template <Chooser kChoose>
Offer offer(const MoeProblem& problem, const DeviceInfo& device) {
  return {.tiling = {.workers = device.processors},
          .scratch_bytes = ExpertBlocks(problem, device, kChoose, nullptr).scratch_bytes()};
}

template <Chooser kChoose>
void run(const MoeProblem& problem, const DeviceInfo& device, const Tiling& /*tiling*/,
         void* scratch, Stream /*stream*/) {
  ExpertBlocks(problem, device, kChoose, scratch).run();
}

}  // namespace

const MoeKernel kMoeByExpert{"cpu_by_expert", DeviceType::kCpu, offer<first_taker<Problem>>,
                             run<first_taker<Problem>>};
const MoeKernel kMoeReference{"cpu_reference", DeviceType::kCpu, offer<reference_choice>,
                              run<reference_choice>};

}  // namespace linfuse::cpu
