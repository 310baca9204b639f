#include <algorithm>
#include <vector>

#include "core/activation.h"
#include "core/footprint.h"
#include "ops/describe.h"

namespace linfuse {
namespace {

constexpr const Check& kCheck = kCheckMatmul;

void check_dtypes(const MatmulArgs& args) {
  const DType in = args.a.dtype;
  if (is_integer(in) && in != DType::kInt8) {
    kCheck.fail("a is ", in, ", expected float32, float16, bfloat16, fp8 or int8");
  }
  if (!is_fp8(in) || !is_fp8(args.b.dtype)) kCheck.dtype("b", args.b.dtype, in);
  kCheck.range("activation", static_cast<int>(args.activation), 0, kLastActivation);
  if (args.bias && !(in == DType::kInt8 && args.bias->dtype == DType::kInt32)) {
    kCheck.floating("bias", args.bias->dtype);
  }
  if (!is_integer(args.out.dtype)) return;
  const bool exact = in == DType::kInt8 && !args.scale_a && !args.scale_b &&
                     (!args.bias || args.bias->dtype == DType::kInt32) &&
                     (args.activation == Activation::kNone || args.activation == Activation::kRelu);
  if (!exact || args.out.dtype == DType::kInt8) {
    kCheck.fail("out is ", args.out.dtype,
                ", expected a floating type; int32 and int64 are for int8 inputs ",
                "with no scales, at most an int32 bias and at most relu");
  }
}

/// The operands as matrices, and a view with no data in the shape of their product.
struct Shapes {
  TensorView a;
  TensorView b;
  TensorView product;

  Shapes(const TensorView& given_a, const TensorView& given_b)
      : a(given_a.axes == 1 ? with_axis(given_a, 0) : given_a),
        b(given_b.axes == 1 ? with_axis(given_b, 1) : given_b) {
    const auto fail = [&](const char* expected) {
      kCheck.fail("a has shape ", shape_text(given_a), " and b ", shape_text(given_b),
                  ", expected ", expected);
    };
    if (a.axes == 0 || b.axes == 0 || column_count(a) != row_count(b)) {
      fail("[..., M, K] and [..., K, N]");
    }
    while (a.axes < b.axes) a = with_axis(a, 0);
    while (b.axes < a.axes) b = with_axis(b, 0);
    product.axes = a.axes;
    product.sizes = a.sizes;
    product.sizes[a.axes - 1] = column_count(b);
    for (int axis = 0; axis + 2 < a.axes; ++axis) {
      product.sizes[axis] = a.sizes[axis] == 1 ? b.sizes[axis] : a.sizes[axis];
      if (b.sizes[axis] != 1 && b.sizes[axis] != product.sizes[axis]) {
        fail("leading axes that broadcast");
      }
      for (TensorView* operand : {&a, &b}) {
        if (operand->sizes[axis] == 1) operand->strides[axis] = 0;
        operand->sizes[axis] = product.sizes[axis];
      }
    }
  }
};

/// `out` with the axes that a vector operand leaves out.
TensorView describe_out(const MatmulArgs& args) {
  const std::vector<std::int64_t> expected = matmul_shape(args.a, args.b);
  if (!std::ranges::equal(std::span(args.out.sizes).first(args.out.axes), expected)) {
    kCheck.fail("out has shape ", shape_text(args.out), ", expected ", list_text(expected));
  }
  kCheck.device("out", args.out.device, args.a.device);
  if (args.out.elements() > 0 && may_overlap_itself(args.out)) {
    kCheck.fail("out is a broadcast or overlapping view, expected elements that do not overlap");
  }
  TensorView out = args.out;
  if (args.b.axes == 1) out = with_axis(out, out.axes);
  if (args.a.axes == 1) out = with_axis(out, out.axes - 1);
  return out;
}

/// `constant_axis` counts from the end: a's scales may not vary along a row, nor b's down a column.
TensorView describe_scale(std::string_view name, const std::optional<TensorView>& scale,
                          const TensorView& out, int constant_axis) {
  if (!scale) return {};
  kCheck.dtype(name, scale->dtype, DType::kFloat32);
  const bool single = scale->elements() == 1;
  const std::optional<TensorView> spread =
      broadcast_to(single ? TensorView(scale->data, scale->dtype, scale->device, {}) : *scale, out);
  if (!spread || (!single && (scale->axes < 2 || scale->sizes[scale->axes - constant_axis] != 1))) {
    kCheck.fail(name, " has shape ", shape_text(*scale), ", expected one element or ",
                constant_axis == 1 ? concat("[..., ", row_count(out), ", 1]")
                                   : concat("[..., 1, ", column_count(out), "]"));
  }
  return *spread;
}

Footprint footprint_of(const TensorView& tensor) {
  if (tensor.axes == 0 || tensor.elements() == 0 || !is_row_major(tensor)) {
    return Footprint::span_of(tensor);
  }
  const std::int64_t columns = tensor.sizes[tensor.axes - 1];
  return {rows_of(tensor), tensor.elements() / columns, columns};
}

void check_inputs_beside_out(const MatmulArgs& args) {
  const auto check = [&](std::string_view name, const std::optional<TensorView>& input) {
    if (!input) return;
    kCheck.device(name, input->device, args.a.device);
    if (overlap(footprint_of(args.out), footprint_of(*input))) {
      kCheck.fail("out overlaps ", name, ", expected its own memory");
    }
  };
  check("a", args.a);
  check("b", args.b);
  check("bias", args.bias);
  check("scale_a", args.scale_a);
  check("scale_b", args.scale_b);
}

/// Leaves few batch axes. One that b and its scales are shared along becomes more rows of a, if
/// strides allow.
void simplify_batches(MatmulProblem& p) {
  std::vector<TensorView*> by_row{&p.out, &p.a};
  for (TensorView* extra : {&p.bias, &p.scale_a, &p.scale_b}) {
    if (extra->data != nullptr) by_row.push_back(extra);
  }
  std::vector<TensorView*> all = by_row;
  all.push_back(&p.b);
  const int last = merge_axes(all, p.out.axes - 2) - 1;
  const std::int64_t m = p.m();
  const auto continues_rows = [&](const TensorView* tensor) {
    return m == 1 || tensor->strides[last] == tensor->strides[last + 1] * m;
  };
  if (last < 0 || !std::ranges::all_of(by_row, continues_rows)) return;
  if (p.b.strides[last] != 0 || (p.scale_b.data != nullptr && p.scale_b.strides[last] != 0)) return;
  for (TensorView* tensor : by_row) {
    tensor->sizes[last + 1] *= tensor->sizes[last];
    if (m == 1) tensor->strides[last + 1] = tensor->strides[last];
  }
  for (TensorView* tensor : all) *tensor = without_axis(*tensor, last);
}

/// An axis of one element may have any stride. Gives it that of a row-major matrix.
void settle_strides(TensorView& matrix) {
  std::int64_t& row_stride = matrix.strides[matrix.axes - 2];
  std::int64_t& column_stride = matrix.strides[matrix.axes - 1];
  if (column_count(matrix) == 1) column_stride = 1;
  if (row_count(matrix) == 1) row_stride = column_stride == 1 ? column_count(matrix) : 1;
}

}  // namespace

std::vector<std::int64_t> matmul_shape(const TensorView& a, const TensorView& b) {
  TensorView shape = Shapes(a, b).product;
  if (a.axes == 1) shape = without_axis(shape, shape.axes - 2);
  if (b.axes == 1) shape = without_axis(shape, shape.axes - 1);
  return {shape.sizes.begin(), shape.sizes.begin() + shape.axes};
}

MatmulProblem describe(const MatmulArgs& args) {
  check_dtypes(args);
  const Shapes shapes(args.a, args.b);
  MatmulProblem p{.device = args.a.device,
                  .a = shapes.a,
                  .b = transposed(shapes.b),
                  .out = describe_out(args),
                  .activation = args.activation,
                  .fast_accum = args.fast_accum,
                  .allow_tf32 = args.allow_tf32};
  if (args.bias) {
    kCheck.shape("bias", *args.bias, {p.n()});
    p.bias = broadcast_to(*args.bias, p.out).value();
  }
  p.scale_a = describe_scale("scale_a", args.scale_a, p.out, 1);
  p.scale_b = describe_scale("scale_b", args.scale_b, p.out, 2);
  check_inputs_beside_out(args);
  simplify_batches(p);
  for (TensorView* matrix : {&p.a, &p.b, &p.out}) settle_strides(*matrix);
  return p;
}

}  // namespace linfuse
