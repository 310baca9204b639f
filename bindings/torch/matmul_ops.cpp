// The matmul ops. python/linfuse/_matmul.py is their public face.
#include <torch/csrc/stable/library.h>

#include <string>

#include "convert.h"
#include "errors.h"
#include "streams.h"

namespace linfuse::binding {
namespace {

void matmul_out_op(const Tensor& a, const Tensor& b, const Optional& bias, std::int64_t activation,
                   const Optional& scale_a, const Optional& scale_b, bool fast_accum,
                   bool allow_tf32, const KernelName& kernel, const Tensor& out) {
  const Arguments arguments("matmul");
  const MatmulArgs args{.a = arguments.view("a", a),
                        .b = arguments.view("b", b),
                        .out = arguments.view("out", out),
                        .bias = arguments.view("bias", bias),
                        .activation = static_cast<Activation>(activation),
                        .scale_a = arguments.view("scale_a", scale_a),
                        .scale_b = arguments.view("scale_b", scale_b),
                        .fast_accum = fast_accum,
                        .allow_tf32 = allow_tf32,
                        .kernel = forced_kernel(kernel)};
  run(Plan(args), args.a.device);
}

Tensor matmul_op(const Tensor& a, const Tensor& b, const Optional& bias, std::int64_t activation,
                 const Optional& scale_a, const Optional& scale_b, bool fast_accum, bool allow_tf32,
                 const KernelName& kernel, ScalarType out_dtype) {
  const Arguments arguments("matmul");
  const Ints shape = matmul_shape(arguments.view("a", a), arguments.view("b", b));
  Tensor out = empty(shape, arguments.dtype("out_dtype", out_dtype), device_of(a));
  matmul_out_op(a, b, bias, activation, scale_a, scale_b, fast_accum, allow_tf32, kernel, out);
  return out;
}

}  // namespace

#define LINFUSE_MATMUL_ARGUMENTS                                                         \
  "Tensor a, Tensor b, Tensor? bias, int activation, Tensor? scale_a, Tensor? scale_b, " \
  "bool fast_accum, bool allow_tf32, str? kernel"

STABLE_TORCH_LIBRARY_FRAGMENT(linfuse, m) {
  m.def("matmul(" LINFUSE_MATMUL_ARGUMENTS ", ScalarType out_dtype) -> Tensor");
  m.def("matmul_out(" LINFUSE_MATMUL_ARGUMENTS ", Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(linfuse, CompositeExplicitAutograd, m) {
  m.impl("matmul", LINFUSE_BOX(&matmul_op));
  m.impl("matmul_out", LINFUSE_BOX(&matmul_out_op));
}

}  // namespace linfuse::binding
