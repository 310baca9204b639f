// LoRA from host tables that give each request a rank and the addresses of its factors.
#include <algorithm>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "adapters/gather.h"
#include "core/footprint.h"
#include "linfuse/borrowed_lora.h"
#include "ops/describe.h"
#include "ops/plan_state.h"

namespace linfuse {
namespace {

constexpr Check kCheck{"lora_by_request"};
constexpr std::int32_t kContext = 0;
constexpr std::int32_t kGeneration = 1;

/// Neighbouring tokens with one adapter, or with none.
struct Run {
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  int rank = 0;
  std::int64_t tokens = 0;
};

/// A validated call.
struct Batch {
  std::int64_t tokens = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  int largest_rank = 0;
  std::vector<Run> runs;
};

void check_table(std::string_view name, const TensorView& table, DType dtype) {
  kCheck.dtype(name, table.dtype, dtype);
  kCheck.device(name, table.device, Device{});
}

void check_tables(const RequestLoraArgs& args) {
  kCheck.axes("request_types", args.request_types, 1);
  const std::int64_t requests = args.request_types.sizes[0];
  check_table("request_types", args.request_types, DType::kInt32);
  kCheck.shape("ranks", args.ranks, {requests});
  check_table("ranks", args.ranks, DType::kInt32);
  const std::int64_t columns = args.pointers.axes == 2 && args.pointers.sizes[1] == 3 ? 3 : 2;
  kCheck.shape("pointers", args.pointers, {requests, columns});
  check_table("pointers", args.pointers, DType::kInt64);
  kCheck.range("weight_index", args.weight_index, 0, std::numeric_limits<std::int32_t>::max());
  if (args.x.axes == 3) return;
  if (!args.context_lengths) kCheck.fail("got no context_lengths, expected them for a packed x");
  kCheck.shape("context_lengths", *args.context_lengths, {requests});
  check_table("context_lengths", *args.context_lengths, DType::kInt32);
}

Batch describe_matrices(const TensorView& x, const TensorView& out) {
  if (x.axes != 2 && x.axes != 3) {
    kCheck.fail("x has shape ", shape_text(x), ", expected [tokens, K] or [requests, length, K]");
  }
  const int last = x.axes - 1;
  if (out.axes != x.axes ||
      !std::equal(x.sizes.begin(), x.sizes.begin() + last, out.sizes.begin())) {
    kCheck.fail("out has shape ", shape_text(out), ", expected the leading axes of x ",
                shape_text(x));
  }
  kCheck.floating("x", x.dtype);
  kCheck.row_major("x", x);
  kCheck.device("out", out.device, x.device);
  Batch batch{.tokens = x.sizes[0] * (x.axes == 3 ? x.sizes[1] : 1),
              .k = x.sizes[last],
              .n = out.sizes[last]};
  kCheck.range("the number of tokens", batch.tokens, 0, std::numeric_limits<std::int32_t>::max());
  if (overlap({describe_output(kCheck, "out", out), batch.tokens, batch.n},
              {rows_of(x), batch.tokens, batch.k})) {
    kCheck.fail("out overlaps x, expected its own memory");
  }
  return batch;
}

std::int32_t entry(const TensorView& table, std::int64_t request) {
  return static_cast<const std::int32_t*>(table.data)[request * table.strides[0]];
}

std::int64_t tokens_of(const RequestLoraArgs& args, std::int64_t request) {
  const std::int32_t type = entry(args.request_types, request);
  if (type == kGeneration) return 1;
  if (type != kContext) {
    kCheck.fail("request_types is ", type, " for request ", request,
                ", expected 0 (context) or 1 (generation)");
  }
  if (args.x.axes == 3 || !args.context_lengths) return args.x.sizes[1];
  const std::int32_t length = entry(*args.context_lengths, request);
  if (length < 0) {
    kCheck.fail("context_lengths is ", length, " for request ", request, ", expected 0 or more");
  }
  return length;
}

const std::byte* factor_of(const RequestLoraArgs& args, std::int64_t request, int column,
                           std::int64_t elements) {
  const TensorView& table = args.pointers;
  const std::byte* address = nullptr;
  std::memcpy(static_cast<void*>(&address),
              static_cast<const std::int64_t*>(table.data) + request * table.strides[0] +
                  column * table.strides[1],
              sizeof(address));
  if (elements > 0 && (address == nullptr || !is_aligned(address, size_of(args.x.dtype)))) {
    kCheck.fail("pointers has ", static_cast<const void*>(address), " for ",
                column == 0 ? 'A' : 'B', " of request ", request, ", expected the address of ",
                args.x.dtype, " values");
  }
  return address + args.weight_index * elements * size_of(args.x.dtype);
}

Run describe_request(const RequestLoraArgs& args, const Batch& batch, std::int64_t request) {
  const int rank = std::max(entry(args.ranks, request), 0);
  if (rank > args.max_rank) {
    kCheck.fail("ranks is ", rank, " for request ", request, ", expected at most ", args.max_rank);
  }
  if (rank == 0) return {.tokens = tokens_of(args, request)};
  return {.a = factor_of(args, request, 0, rank * batch.k),
          .b = factor_of(args, request, 1, rank * batch.n),
          .rank = rank,
          .tokens = tokens_of(args, request)};
}

Batch describe(const RequestLoraArgs& args) {
  Batch batch = describe_matrices(args.x, args.out);
  check_tables(args);
  if (batch.tokens == 0) return batch;
  std::int64_t owned = 0;
  for (std::int64_t request = 0; request < args.ranks.sizes[0]; ++request) {
    const Run run = describe_request(args, batch, request);
    if (run.tokens == 0) continue;
    owned += run.tokens;
    batch.largest_rank = std::max(batch.largest_rank, run.rank);
    Run* const previous = batch.runs.empty() ? nullptr : &batch.runs.back();
    if (previous != nullptr && previous->a == run.a && previous->b == run.b &&
        previous->rank == run.rank) {
      previous->tokens += run.tokens;
    } else {
      batch.runs.push_back(run);
    }
  }
  if (owned != batch.tokens) {
    kCheck.fail("the requests own ", owned, " tokens, expected the ", batch.tokens, " of x");
  }
  return batch;
}

Rows from_row(const Rows& rows, std::int64_t first) {
  return {.data = rows.row(first), .stride = rows.stride, .dtype = rows.dtype};
}

/// Runs at most one table of `runs`, and returns how many tokens they own.
std::int64_t run_table(const RequestLoraArgs& args, const Batch& batch, std::span<const Run> runs,
                       std::int64_t first_token, const Rows& shrunk, Stream stream) {
  gather::Table a{.width = batch.k, .shrinks = true, .transposed = args.transposed};
  gather::Table b{.width = batch.n, .shrinks = false, .transposed = args.transposed};
  std::int32_t tokens = 0;
  int rank = 0;
  for (const Run& run : runs) {
    tokens += static_cast<std::int32_t>(run.tokens);
    rank = std::max(rank, run.rank);
    a.runs[a.count++] = {run.a, tokens, run.rank};
    b.runs[b.count++] = {run.b, tokens, run.rank};
  }
  const auto product = [&](std::int64_t outputs, std::int64_t inputs, Rows x, Rows out) {
    return gather::Product{args.x.device,
                           args.x.dtype,
                           tokens,
                           outputs,
                           inputs,
                           from_row(x, first_token),
                           from_row(out, first_token)};
  };
  gather::run(product(rank, batch.k, rows_of(args.x), shrunk), a, stream);
  gather::Product expand = product(batch.n, rank, shrunk, rows_of(args.out));
  expand.follows_shrink = rank > 0;
  gather::run(expand, b, stream);
  return tokens;
}

class RequestCall final : public Plan::State {
 public:
  explicit RequestCall(const RequestLoraArgs& args)
      : State(kCheck), args_(args), batch_(describe(args)) {}

  [[nodiscard]] std::string_view kernel() const override {
    return gather::kernel_name(args_.x.device.type);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    ScratchCarver carver;
    gather::carve_shrunk(batch_.tokens, batch_.largest_rank, carver);
    return ScratchCarver::with_slack(carver.bytes());
  }

 private:
  [[nodiscard]] bool empty() const override { return batch_.tokens == 0; }

  [[nodiscard]] std::string problem_text() const override {
    return concat(args_.x.device, ' ', args_.x.dtype, " tokens=", batch_.tokens, " k=", batch_.k,
                  " n=", batch_.n, " max_rank=", batch_.largest_rank);
  }

  void check_apart(const CallScratch& scratch) const override {
    scratch.check_apart("out", args_.out);
    scratch.check_apart("x", args_.x);
    const auto factor = [&](const std::byte* data, std::int64_t elements) {
      return Footprint({const_cast<std::byte*>(data), 0, args_.x.dtype}, 1, elements);
    };
    for (const Run& run : batch_.runs) {
      scratch.check_apart("A", factor(run.a, run.rank * batch_.k));
      scratch.check_apart("B", factor(run.b, run.rank * batch_.n));
    }
  }

  void launch(void* scratch, Stream stream) const override {
    ScratchCarver carver(scratch);
    const Rows shrunk = gather::carve_shrunk(batch_.tokens, batch_.largest_rank, carver);
    std::int64_t first_token = 0;
    for (std::span<const Run> rest = batch_.runs; !rest.empty();) {
      const std::size_t count = std::min<std::size_t>(rest.size(), gather::Table::kMaxRuns);
      first_token += run_table(args_, batch_, rest.first(count), first_token, shrunk, stream);
      rest = rest.subspan(count);
    }
  }

  RequestLoraArgs args_;
  Batch batch_;
};

}  // namespace

Plan::Plan(const RequestLoraArgs& args) : state_(std::make_shared<RequestCall>(args)) {}

std::size_t scratch_bytes(const RequestLoraArgs& args) { return Plan(args).scratch_bytes(); }

void lora_by_request(const RequestLoraArgs& args, Scratch scratch, Stream stream) {
  Plan(args).run(scratch, stream);
}

}  // namespace linfuse
