"""The cases of TVM's cuBLAS offload, in TVM and at its tolerances, against its LLVM build."""

import pytest
import torch
import tvm_cases
from tvm_cases import bound, stored

pytest.importorskip("tvm")

from relax_modules import check_against_tvm, compiled, module_of, steps
from tvm import relax
from tvm.relax import op

from linfuse.integrations.tvm import offload

E4M3 = "float8_e4m3fn"


def product(x, y, transposed, out_dtype):
    axes = [*range(y.ty.ndim - 2), -1, -2]
    return op.matmul(x, op.permute_dims(y, axes) if transposed else y, out_dtype)


def below_five(shape, dtype="float32"):
    return (5 * torch.rand(shape)).to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("case", tvm_cases.FLOATING, ids=str)
def test_a_floating_point(case, dtype):
    x_shape, y_shape, transposed, has_bias, activation = case
    shapes = [x_shape, stored(y_shape, transposed), *[y_shape[-1:]] * has_bias]

    def layer(x, y, bias=None):
        result = product(x, y, transposed, dtype)
        result = op.add(result, bias) if has_bias else result
        return getattr(op.nn, activation)(result) if activation else result

    module = module_of(layer, *((shape, dtype) for shape in shapes))
    inputs = [torch.randn(bound(shape)).to(getattr(torch, dtype)) for shape in shapes]
    fused = {*["b_axes"] * transposed, *["bias"] * has_bias, activation} - {None}
    check_against_tvm(module, inputs, [fused], 1e-2)


@pytest.mark.parametrize("case", tvm_cases.INT8, ids=str)
def test_b_int8_over_its_whole_range(case):
    x_shape, y_shape, transposed = case
    shapes = x_shape, stored(y_shape, transposed)
    module = module_of(
        lambda x, y: product(x, y, transposed, "int32"), *((shape, "int8") for shape in shapes)
    )
    inputs = [torch.randint(-128, 128, bound(shape), dtype=torch.int8) for shape in shapes]
    check_against_tvm(module, inputs, [{"b_axes"} if transposed else set()], 0)


@pytest.mark.parametrize(
    ("shapes", "dtype", "out_dtype"),
    [
        *zip(tvm_cases.NARROW, [E4M3] * 3, ["float32", "float16", "float32"], strict=True),
        *((shapes, "bfloat16", "float32") for shapes in tvm_cases.NARROW),
    ],
    ids=str,
)
def test_c_fp8_and_bfloat16(shapes, dtype, out_dtype):
    types = [(shape, dtype) for shape in shapes]
    offloaded = offload(module_of(lambda x, y: product(x, y, True, out_dtype), *types))
    assert steps(offloaded) == [{"b_axes"}]
    # TVM's own build would round each partial sum to an fp16 result's type.
    reference = module_of(lambda x, y: op.astype(product(x, y, True, "float32"), out_dtype), *types)
    inputs = [below_five(*each) for each in types]
    actual, expected = (compiled(module)(*inputs) for module in (offloaded, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_c_dequantized_fp8():
    def layer(x, y):
        scale, zero = relax.const(0.34786, "float16"), relax.const(0, "float16")
        return op.dequantize(product(x, y, True, "float32"), scale, zero, -1, "float16")

    types = [(shape, E4M3) for shape in tvm_cases.NARROW[0]]
    inputs = [below_five(*each) for each in types]
    check_against_tvm(module_of(layer, *types), inputs, [{"b_axes", "scale_a", "saturate"}], 1e-3)


def test_c_multiplied_fp8():
    def layer(x, y, scale_x, scale_y):
        scaled = op.multiply(product(x, y, True, "float32"), op.multiply(scale_x, scale_y))
        return op.astype(scaled, "float16")

    types = [*((shape, E4M3) for shape in tvm_cases.NARROW[0]), *[((1,), "float32")] * 2]
    inputs = [below_five(*each) for each in types]
    check_against_tvm(module_of(layer, *types), inputs, [{"b_axes", "scale_a", "scale_b"}], 1e-3)
