// The ops behind python/linfuse/compat.
#include <torch/csrc/stable/library.h>

#include <string>

#include "convert.h"
#include "errors.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

void add_stacked_lora_op(const Tensor& y, const Tensor& x, const Optional& a, const Tensor& b,
                         const Tensor& ids, double scale, const Optional& buffer) {
  Arguments arguments("add_lora");
  const Output output(arguments, "y", y);
  const StackedLoraArgs args{
      .y = output.view(),
      .x = arguments.row_major("x", x),
      .a = a ? std::optional(arguments.view("a", *a)) : std::nullopt,
      .b = arguments.view("b", b),
      .ids = arguments.view("ids", ids),
      .scale = static_cast<float>(scale),
      .buffer = buffer ? std::optional(arguments.view("buffer", *buffer)) : std::nullopt};
  run(Plan(args), args.x.device);
  output.write_back();
}

Tensor lora_by_request_op(const Tensor& x, std::int64_t n, ScalarType out_dtype,
                          const Tensor& request_types, const Optional& context_lengths,
                          const Tensor& ranks, const Tensor& pointers, std::int64_t max_rank,
                          std::int64_t weight_index, bool transposed) {
  Arguments arguments("lora_by_request");
  RequestLoraArgs args{.x = arguments.row_major("x", x),
                       .request_types = arguments.view("request_types", request_types),
                       .context_lengths = arguments.row_major("context_lengths", context_lengths),
                       .ranks = arguments.view("ranks", ranks),
                       .pointers = arguments.view("pointers", pointers),
                       .max_rank = max_rank,
                       .weight_index = weight_index,
                       .transposed = transposed};
  Tensor out = empty_with_columns(args.x, n, arguments.dtype("out_dtype", out_dtype));
  args.out = arguments.view("out", out);
  run(Plan(args), args.x.device);
  return out;
}

/// The first `n` values of a [1, padded N] row.
TensorView per_row(const Arguments& arguments, std::string_view name, const Tensor& tensor,
                   std::int64_t padded, std::int64_t n) {
  const TensorView row = arguments.view(name, tensor);
  if (row.axes != 2 || row.sizes[0] != 1 || row.sizes[1] != padded) {
    arguments.fail(name, "is not [1, " + std::to_string(padded) +
                             "], expected the result of allspark_repack_weight");
  }
  return {row.data, row.dtype, row.device, {n}, {row.strides[1]}};
}

Tensor allspark_gemm_op(const Tensor& a, const Tensor& codes, const Tensor& scales,
                        const Optional& zeros, std::int64_t n, std::int64_t group_size,
                        std::int64_t /*sm_count*/, std::int64_t /*sm_version*/,
                        std::int64_t /*cublas_threshold*/, bool has_zp, bool /*reordered*/) {
  constexpr std::int64_t kRowMultiple = 32;
  constexpr std::int64_t kByteMultiple = 16;
  Arguments arguments("allspark_w8a16_gemm");
  if (group_size != -1) {
    arguments.fail("group_size", "is " + std::to_string(group_size) + ", expected -1");
  }
  if (has_zp && !zeros) arguments.fail("b_qzeros", "is None, expected zero points with has_zp");
  LinearArgs args{.x = arguments.row_major("a", a)};
  if (args.x.axes == 0) arguments.fail("a", "has no axes, expected [M, K]");
  const std::int64_t k = args.x.sizes[args.x.axes - 1];
  const std::int64_t padded = (n + kRowMultiple - 1) / kRowMultiple * kRowMultiple;
  const std::int64_t row_bytes = (k + kByteMultiple - 1) / kByteMultiple * kByteMultiple;
  if (n < 0 || codes.scalar_type() != ScalarType::Byte || codes.dim() != 2 ||
      codes.size(0) != padded || codes.size(1) != row_bytes || !codes.is_contiguous() ||
      (!codes.is_cpu() && !codes.is_cuda())) {
    arguments.fail("b_qweight", "is not a contiguous uint8 [" + std::to_string(padded) + ", " +
                                    std::to_string(row_bytes) + "] for n = " + std::to_string(n) +
                                    " and K = " + std::to_string(k) +
                                    ", expected the result of allspark_repack_weight");
  }
  args.weight = {.format = Format::kInt8, .k = k, .part_count = 1};
  args.weight.parts[0] = {codes.const_data_ptr(), DType::kInt8, device_of(codes), {n, row_bytes}};
  args.weight.scales = per_row(arguments, "b_scales", scales, padded, n);
  if (zeros) args.weight.zeros = per_row(arguments, "b_qzeros", *zeros, padded, n);
  args.weight.seal = {args.weight, {.settled = false}};

  Tensor out = empty_with_columns(args.x, n, args.x.dtype);
  args.out = arguments.view("out", out);
  run(Plan(args), args.x.device);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def(
      "add_stacked_lora(Tensor(a!) y, Tensor x, Tensor? a, Tensor b, Tensor ids, float scale, "
      "Tensor(b!)? buffer) -> ()");
  m.def(
      "lora_by_request(Tensor x, int n, ScalarType out_dtype, Tensor request_types, "
      "Tensor? context_lengths, Tensor ranks, Tensor pointers, int max_rank, int weight_index, "
      "bool transposed) -> Tensor");
  m.def(
      "allspark_w8a16_gemm(Tensor a, Tensor b_qweight, Tensor b_scales, Tensor? b_qzeros, int n, "
      "int group_size, int sm_count, int sm_version, int CUBLAS_M_THRESHOLD, "
      "bool has_zp, bool n32k16_reorder) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("add_stacked_lora", LINFUSE_BOX(&add_stacked_lora_op));
  m.impl("lora_by_request", LINFUSE_BOX(&lora_by_request_op));
  m.impl("allspark_w8a16_gemm", LINFUSE_BOX(&allspark_gemm_op));
}

}  // namespace linfuse::binding
