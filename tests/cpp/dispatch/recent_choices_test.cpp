// Sequences of nearly equal calls on one thread: a remembered plan must be the one that a fresh
// search gives.
#include "dispatch/recent_choices.h"

#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "dispatch/kernel_list.h"
#include "support/imaginary.h"

namespace linfuse::test {
namespace {

constexpr DeviceInfo kH100 = kDevices[2];
constexpr int kSide = 1024;

void* address(std::uintptr_t number) { return imaginary(number, DType::kInt8, {}, {}).data; }

struct Change {
  const char* name;
  std::function<void(Problem&)> apply;
};

#define LINFUSE_CHANGE(...)                        \
  Change {                                         \
#__VA_ARGS__, [](Problem & p) { __VA_ARGS__; } \
  }

void add_changes_of(std::vector<Change>& changes, const char* name,
                    const std::function<Rows&(Problem&)>& rows) {
  changes.push_back({name, [=](Problem& p) { rows(p).data = static_cast<char*>(address(9)) + 4; }});
  changes.push_back({name, [=](Problem& p) { rows(p).stride += 4; }});
  changes.push_back({name, [=](Problem& p) {
                       DType& dtype = rows(p).dtype;
                       dtype = is_integer(dtype) ? DType::kInt64 : DType::kFloat16;
                     }});
}

/// Each alters one field, and together they reach every field of a Problem.
std::vector<Change> single_changes() {
  std::vector<Change> changes{
      LINFUSE_CHANGE(p.device.index = 1),
      LINFUSE_CHANGE(p.tokens += 1),
      LINFUSE_CHANGE(p.k -= 128),
      LINFUSE_CHANGE(p.n -= 128),
      LINFUSE_CHANGE(p.weight.format = Format::kFp8),
      LINFUSE_CHANGE(p.weight.part_count = 0),
      LINFUSE_CHANGE(p.weight.parts[0].data += 2),
      LINFUSE_CHANGE(p.weight.parts[0].stride_bytes += 2),
      LINFUSE_CHANGE(p.weight.parts[0].end_row -= 8),
      LINFUSE_CHANGE(p.weight.parts[7].end_row = 8),
      LINFUSE_CHANGE(p.weight.group_size = 32),
      LINFUSE_CHANGE(p.weight.quantizes_inputs = true),
      LINFUSE_CHANGE(p.weight.has_block_scales = true),
      LINFUSE_CHANGE(p.weight.input_scale = 0.5F),
      LINFUSE_CHANGE(p.weight.borrowed = true),
      LINFUSE_CHANGE(p.weight.fast_accum = true),
      LINFUSE_CHANGE(p.weight.unsettled = true),
      LINFUSE_CHANGE(p.weight.exceeds_float16 = true),
      LINFUSE_CHANGE(p.weight.places = static_cast<std::int32_t*>(address(8))),
      LINFUSE_CHANGE(p.weight.place_count *= 2),
      LINFUSE_CHANGE(p.weight.global_scales = static_cast<float*>(address(8))),
      LINFUSE_CHANGE(p.adapters.table = p.has_adapters() ? nullptr : address(4)),
      LINFUSE_CHANGE(p.adapters.slices = 7),
      LINFUSE_CHANGE(p.adapters.slots = 1000),
      LINFUSE_CHANGE(p.adapters.max_rank = 256),
      LINFUSE_CHANGE(p.adapters.staged = true),
      LINFUSE_CHANGE(p.activation = Activation::kSilu),
      LINFUSE_CHANGE(p.gate = Gate::kStacked),
      LINFUSE_CHANGE(p.residual.data = p.out.data),
      LINFUSE_CHANGE(p.residual.data = p.x.data)};
  add_changes_of(changes, "x", [](Problem& p) -> Rows& { return p.x; });
  add_changes_of(changes, "scales", [](Problem& p) -> Rows& { return p.weight.scales; });
  add_changes_of(changes, "zeros", [](Problem& p) -> Rows& { return p.weight.zeros; });
  add_changes_of(changes, "ids", [](Problem& p) -> Rows& { return p.adapters.ids; });
  add_changes_of(changes, "bias", [](Problem& p) -> Rows& { return p.bias; });
  add_changes_of(changes, "residual", [](Problem& p) -> Rows& { return p.residual; });
  add_changes_of(changes, "out", [](Problem& p) -> Rows& { return p.out; });
  add_changes_of(changes, "base", [](Problem& p) -> Rows& { return p.base.values; });
  add_changes_of(changes, "token scales", [](Problem& p) -> Rows& { return p.base.scales; });
  return changes;
}

Problem layer(Format format, int tokens, bool adapted) {
  Problem problem = problem_of(DeviceType::kCuda, DType::kBFloat16, tokens, kSide, kSide, adapted);
  problem.weight.format = format;
  problem.weight.place_count = kSide;
  if (format != Format::kDense) problem.weight.scales = {address(6), 8, DType::kBFloat16};
  if (format == Format::kInt4) problem.weight.group_size = 128;
  return problem;
}

/// Tells questions apart by giving each search a number of its own.
class Numbered {
 public:
  std::size_t operator()(const Problem& problem, const DeviceInfo& device = kH100) {
    return recent_.get(problem, device, [&] { return Choice{.scratch_bytes = ++searches_}; })
        .scratch_bytes;
  }

 private:
  RecentChoices recent_;
  std::size_t searches_ = 0;
};

TEST(RecentChoices, EveryFieldMakesANewQuestion) {
  Numbered number_of;
  const Problem first = layer(Format::kInt4, 8, true);
  std::size_t questions = number_of(first);
  for (const Change& change : single_changes()) {
    Problem problem = first;
    change.apply(problem);
    EXPECT_EQ(number_of(problem), ++questions) << change.name;
    EXPECT_EQ(number_of(problem), questions) << change.name;
    EXPECT_EQ(number_of(first), 1U) << change.name;
  }
  for (int DeviceInfo::*field :
       {&DeviceInfo::processors, &DeviceInfo::capability, &DeviceInfo::max_shared_bytes}) {
    DeviceInfo other = kH100;
    other.*field -= 1;
    EXPECT_EQ(number_of(first, other), ++questions);
  }
}

TEST(RecentChoices, OfAnAddressOnlyTheAlignmentCounts) {
  Numbered number_of;
  for (const auto& [offset, number] : {std::pair{0, 1U}, {2, 2U}, {4096, 1U}, {4098, 2U}}) {
    Problem problem = layer(Format::kDense, 8, true);
    problem.x.data = problem.x.row(0) + offset;
    EXPECT_EQ(number_of(problem), number) << offset;
  }
}

#ifdef LINFUSE_WITH_CUDA

void expect_a_fresh_plan(const Problem& problem, const DeviceInfo& gpu) {
  const Choice remembered = remembered_taker(problem, gpu);
  const Choice fresh = first_taker(problem, gpu);
  EXPECT_EQ(remembered.kernel, fresh.kernel);
  EXPECT_TRUE(remembered.tiling == fresh.tiling);
  EXPECT_EQ(remembered.scratch_bytes, fresh.scratch_bytes);
}

TEST(RecentChoices, ALayerInActivationOrderGetsItsOwnScratch) {
  Problem problem = layer(Format::kInt4, 8, false);
  const std::size_t plain = choose(kCheckLinear, problem, kH100).scratch_bytes;
  problem.weight.places = static_cast<std::int32_t*>(address(8));
  EXPECT_GT(choose(kCheckLinear, problem, kH100).scratch_bytes, plain);
  expect_a_fresh_plan(problem, kH100);
}

TEST(RecentChoices, EveryPlanOfASequenceEqualsAFreshOne) {
  const std::vector<Change> changes = single_changes();
  for (const Format format : {Format::kDense, Format::kInt8, Format::kInt4}) {
    for (const int tokens : {1, 16, 32, 256}) {
      for (const bool adapted : {false, true}) {
        const Problem first = layer(format, tokens, adapted);
        for (const Change& change : changes) {
          SCOPED_TRACE(concat(tokens, " tokens, ", static_cast<int>(format), ": ", change.name));
          Problem second = first;
          change.apply(second);
          for (const DeviceInfo& gpu : std::span(kDevices).subspan(2)) {
            for (const Problem& problem : {first, second, first}) expect_a_fresh_plan(problem, gpu);
          }
        }
      }
    }
  }
}

#endif

}  // namespace
}  // namespace linfuse::test
