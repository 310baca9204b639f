#include "support/suite.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <numeric>
#include <set>

#include "core/check.h"
#include "support/placed_layer.h"

namespace linfuse::test {
namespace {

constexpr int kFailuresShown = 4;  // per kernel and suite

std::uint64_t seed_of_running_test() {
  const std::string_view name = testing::UnitTest::GetInstance()->current_test_info()->name();
  return std::accumulate(name.begin(), name.end(), std::uint64_t{0},
                         [](std::uint64_t hash, char letter) { return hash * 131 + letter; });
}

int draw_tokens(Random& random, Batch batch) {
  if (batch == Batch::kFew) return random.pick({1, 1, 2, 3, 4, 5, 8});
  return batch == Batch::kDecode ? random.between(9, 32) : random.between(33, 150);
}

void draw_epilogue(Random& random, Case& c) {
  if (random.one_in(2)) c.bias = c.dtype;
  if (random.one_in(3)) c.residual = c.dtype;
  if (random.one_in(3)) c.gate = random.pick({Gate::kStacked, Gate::kInterleaved});
  c.activation = c.exact ? random.pick({Activation::kNone, Activation::kNone, Activation::kRelu})
                         : static_cast<Activation>(random.between(0, 4));
}

void draw_four_bit_float(Random& random, Case& c) {
  c.format = random.pick({Format::kMxfp4, Format::kNvfp4, Format::kNf4});
  c.group_size = c.format == Format::kMxfp4 ? 32 : 16;
  if (c.format != Format::kNf4) return;
  c.group_size = random.pick({64, 64, 32, 256});
  c.scale_dtype = random.pick({DType::kFloat32, c.dtype});
  c.order = random.pick({Order::kPlain, Order::kPlain, Order::kShuffled});
}

void draw_format(Random& random, Form form, Case& c) {
  if (form == Form::kFloat4) return draw_four_bit_float(random, c);
  if (form == Form::kW8A8) {
    c.format = random.pick({Format::kInt8, Format::kFp8});
    // A token's own scale is no power of two.
    c.inputs =
        c.exact || random.one_in(3) ? Inputs::kQuantizedStatically : Inputs::kQuantizedPerToken;
    if (c.format == Format::kFp8 && c.inputs == Inputs::kQuantizedPerToken && random.one_in(2)) {
      c.group_size = kInputGroup;
      c.scale_dtype = random.pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    }
    return;
  }
  c.format = form == Form::kInt4  ? Format::kInt4
             : form == Form::kFp8 ? Format::kFp8
                                  : Format::kInt8;
  c.zero_point = form != Form::kFp8 && random.one_in(2);
  if (form == Form::kInt8 || (form != Form::kGroupedInt8 && random.one_in(4))) return;
  c.group_size = random.pick({32, 64, 128, 128, 96, 512});
  c.scale_dtype = random.pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  if (random.one_in(3)) c.scale_dtype = c.dtype;
  c.order = random.pick({Order::kPlain, Order::kPlain, Order::kShuffled, Order::kShard});
}

void draw_adapters(Random& random, Case& c) {
  c.ranks.resize(random.between(1, 4));
  for (int& rank : c.ranks) rank = random.pick({4, 8, 16, 16, 20, 32});
  c.spare_rank = random.pick({0, 0, 32});
  c.slices = random.between(1, 3);
  c.uneven_slices = random.one_in(3);
  c.ids = random.pick({Ids::kShuffled, Ids::kSomeNegative, Ids::kRuns});
  c.id_dtype = random.pick({DType::kInt32, DType::kInt64});
}

/// The second run finds other garbage in its scratch, and must give the same bits.
std::string run_twice(Backend& backend, PlacedLayer& layer, const Plan& plan,
                      const Expected& expected) {
  GuardedMatrix::Image first;
  for (const int garbage : {0xFF, 0x01}) {
    layer.restore();
    const GuardedScratch scratch(backend, plan.scratch_bytes(), garbage);
    plan.run(scratch.get(), backend.stream());
    if (!first.empty()) return layer.out().download() == first ? "" : "  a second run differs";
    first = layer.out().download();
    if (!scratch.guards_intact()) return "  it wrote outside its scratch";
    if (std::string faults = layer.faults(first, expected); !faults.empty()) return faults;
  }
  return "";
}

Call call_of(const Case& c) {
  if (c.lora_only) return Call::kAddLora;
  return c.format == Format::kInt8 && c.inputs != Inputs::kPlain ? Call::kIntegerLinear
                                                                 : Call::kLinear;
}

struct Tally {
  std::multiset<Call> ran;
  int failed = 0;
};

using Tallies = std::map<std::string_view, Tally>;

void check_case(Backend& backend, const Case& c, Tallies& tallies) {
  const LayerData data(c);
  const Expected expected = reference(c, data);
  PlacedLayer layer(backend, c, data);
  for (auto& [kernel, tally] : tallies) {
    const std::optional<Plan> plan = layer.plan(kernel);
    if (!plan) {
      EXPECT_FALSE(kernel.ends_with("_reference")) << kernel << " refused " << c;
      continue;
    }
    tally.ran.insert(call_of(c));
    const auto call = [&, name = kernel] {
      return concat(name, " (", layer.explain(name).tiling, ") on ", c, '\n');
    };
    try {
      const std::string faults = run_twice(backend, layer, *plan, expected);
      if (!faults.empty() && ++tally.failed <= kFailuresShown) ADD_FAILURE() << call() << faults;
    } catch (const DeviceError& error) {
      throw DeviceError(call() + error.what());
    }
  }
}

/// Deals the cases to threads, which share the back end's stream.
void check_on_threads(Backend& backend, const std::vector<Case>& cases, int threads,
                      Tallies& tallies) {
  const auto check_share = [&](int thread, Tallies own) {
    omp_set_num_threads(1);
    for (std::size_t i = thread; i < cases.size(); i += threads) check_case(backend, cases[i], own);
    return own;
  };
  std::vector<std::future<Tallies>> shares(threads);
  for (int thread = 0; thread < threads; ++thread) {
    shares[thread] = std::async(std::launch::async, check_share, thread, tallies);
  }
  for (auto& share : shares) {
    for (auto& [kernel, tally] : share.get()) {
      tallies[kernel].ran.merge(tally.ran);
      tallies[kernel].failed += tally.failed;
    }
  }
}

}  // namespace

Suite::Suite(Backend& backend, int variation)
    : backend_(&backend), random_(seed_of_running_test() + variation) {}

Case Suite::draw(Batch batch, Form form) {
  Case c{.seed = random_.next() % 1000000,
         .lora_only = form == Form::kLoraOnly,
         .exact = random_.one_in(3),
         .dtype = random_.pick({DType::kFloat16, DType::kBFloat16}),
         .tokens = draw_tokens(random_, batch),
         .k = random_.pick({64, 128, 208, 320, 576}),
         .columns = random_.pick({48, 64, 96, 136, 192})};
  // Tensor cores have no use for fp32, so on a GPU it has a suite of its own.
  if (backend_->device().type == DeviceType::kCpu && random_.one_in(3)) c.dtype = DType::kFloat32;
  c.weights_may_round = c.fp8_sums_may_truncate = backend_->device().type != DeviceType::kCpu;
  if (form != Form::kDense && !c.lora_only) draw_format(random_, form, c);
  if (!c.lora_only) draw_epilogue(random_, c);
  if (c.lora_only || !random_.one_in(3)) draw_adapters(random_, c);
  c.x_layout.gap = random_.pick({0, 0, 8});
  c.out_layout.gap = random_.pick({0, 8});
  return c;
}

void Suite::vary(const Edit& edit, std::initializer_list<Form> forms) {
  for (const Batch batch : kBatches) {
    for (const Form form : forms) {
      Case c = draw(batch, form);
      edit(c);
      add(c);
    }
  }
}

void Suite::check(Takers takers, int threads) const {
  Tallies tallies;
  for (const std::string_view kernel : backend_->kernels()) tallies[kernel] = {};
  if (tallies.empty()) GTEST_SKIP() << "LINFUSE_TEST_KERNELS names no kernel of this device";
  ASSERT_FALSE(cases_.empty());
  if (threads > 1) {
    check_on_threads(*backend_, cases_, threads, tallies);
  } else {
    for (const Case& c : cases_) check_case(*backend_, c, tallies);
  }

  std::cout << "  of " << cases_.size() << " cases:";
  for (const auto& [kernel, tally] : tallies) {
    std::cout << ' ' << kernel << ' ' << tally.ran.size();
    if (tally.failed > 0) std::cout << " (" << tally.failed << " FAILED)";
  }
  std::cout << std::endl;
  if (takers == Takers::kReference) return;
  for (const Call call : kCalls) {
    const auto example = std::find_if(cases_.begin(), cases_.end(),
                                      [&](const Case& c) { return call_of(c) == call; });
    if (example == cases_.end()) continue;
    for (const auto& [kernel, tally] : tallies) {
      EXPECT_TRUE(tally.ran.contains(call) || !takes_ordinary(*backend_, kernel, call))
          << kernel << " refused every call of the suite that is like " << *example;
    }
  }
}

int from_environment(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

std::vector<Case> every_other_format() {
  std::vector<Case> formats;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const DType other = dtype == DType::kFloat16 ? DType::kBFloat16 : DType::kFloat16;
    const auto add = [&](Case c) {
      c.dtype = dtype;
      formats.push_back(c);
    };
    add({.format = Format::kInt4, .zero_point = true});
    add({.format = Format::kInt4, .group_size = 128, .scale_dtype = dtype});
    add({.format = Format::kInt4, .zero_point = true, .group_size = 128, .scale_dtype = dtype});
    add({.format = Format::kInt4,
         .zero_point = true,
         .group_size = 32,
         .scale_dtype = dtype,
         .order = Order::kShuffled});
    add({.format = Format::kInt4, .zero_point = true, .group_size = 64, .scale_dtype = other});
    add({.format = Format::kInt8, .zero_point = true, .group_size = 32});
    add({.format = Format::kInt8, .group_size = 128, .scale_dtype = dtype});
    add({.format = Format::kMxfp4, .group_size = 32});
    add({.format = Format::kNvfp4, .group_size = 16});
    add({.format = Format::kNf4, .group_size = 64});
    add({.format = Format::kFp8});
    add({.format = Format::kFp8, .group_size = 128});
    add({.format = Format::kInt8, .inputs = Inputs::kQuantizedPerToken});
    add({.format = Format::kFp8, .inputs = Inputs::kQuantizedPerToken});
    add({.format = Format::kFp8, .group_size = 128, .inputs = Inputs::kQuantizedPerToken});
  }
  return formats;
}

Case with_format_of(const Case& format, Case c) {
  if (c.bias) c.bias = format.dtype;
  if (c.residual) c.residual = format.dtype;
  c.dtype = format.dtype;
  c.format = format.format;
  c.zero_point = format.zero_point;
  c.group_size = format.group_size;
  c.scale_dtype = format.scale_dtype;
  c.order = format.order;
  c.inputs = format.inputs;
  c.exact = c.exact && c.inputs == Inputs::kPlain;  // a token's own scale is no power of two
  return c;
}

Case with_norm(Norm norm, DType weight_dtype, Case c) {
  c.norm = norm;
  c.norm_dtype = weight_dtype;
  c.exact = c.large_shrunk = false;
  // In fp32, the norm's last bits are not known, and could change a code.
  if (c.inputs != Inputs::kPlain && c.dtype == DType::kFloat32) c.dtype = DType::kBFloat16;
  return c;
}

bool takes_ordinary(Backend& backend, std::string_view kernel, Call call) {
  for (const int tokens : {1, 16, 128}) {
    for (const Format format : {Format::kDense, Format::kInt8}) {
      Case c{.tokens = tokens, .k = 256, .columns = 128, .format = format};
      if (call == Call::kIntegerLinear) {
        if (format == Format::kDense) continue;
        c.inputs = Inputs::kQuantizedPerToken;
      } else if (call == Call::kAddLora) {
        c.lora_only = true;
        c.ranks = {16};
      }
      if (PlacedLayer(backend, c, LayerData(c)).plan(kernel)) return true;
    }
  }
  return false;
}

}  // namespace linfuse::test
