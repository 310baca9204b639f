"""TVM's cases at its tolerances, through `matmul`."""

import pytest
import torch
import tvm_cases
from bounds import ACTIVATIONS
from tvm_cases import bound, stored

import linfuse

E4M3 = torch.float8_e4m3fn


def operands(draw, x_shape, y_shape, transposed, dtype, device):
    x = draw(bound(x_shape)).to(dtype).to(device)
    y = draw(stored(bound(y_shape), transposed)).to(dtype).to(device)
    return x, y.mT if transposed else y


def below_five(shape):
    return 5 * torch.rand(shape)


def assert_within(actual, expected, tolerance, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("case", tvm_cases.FLOATING, ids=str)
def test_floating_point(device, case, dtype):
    *form, has_bias, activation = case
    x, y = operands(torch.randn, *form, dtype, device)
    bias = torch.randn(y.shape[-1]).to(device, dtype) if has_bias else None
    expected = ACTIVATIONS[activation](x.double() @ y.double() + (bias if has_bias else 0))
    assert_within(linfuse.matmul(x, y, bias, activation=activation), expected, 1e-2, dtype)


@pytest.mark.parametrize("draw", [torch.randn, lambda shape: torch.randint(-128, 128, shape)])
@pytest.mark.parametrize("case", tvm_cases.INT8, ids=str)
def test_int8(device, case, draw):
    x, y = operands(draw, *case, torch.int8, device)
    assert_within(linfuse.matmul(x, y), x.double() @ y.double(), 0, torch.int32)


@pytest.mark.parametrize(
    ("shapes", "out_dtype"),
    list(zip(tvm_cases.NARROW, [torch.float32, torch.float16, torch.float32], strict=True)),
)
def test_fp8(device, shapes, out_dtype):
    x, y = (below_five(shape).to(E4M3).to(device) for shape in shapes)
    expected = (x.float() @ y.float().mT).to(out_dtype).double()
    assert_within(linfuse.matmul(x, y.mT, out_dtype=out_dtype), expected, 1e-3, out_dtype)


@pytest.mark.parametrize("scaled_twice", [False, True])
def test_fp8_with_scales(device, scaled_twice):
    x, y = (below_five(shape).to(E4M3).to(device) for shape in tvm_cases.NARROW[0])
    scale_a = (below_five(1) if scaled_twice else torch.tensor(0.347900390625)).to(device)
    scale_b = below_five(1).to(device) if scaled_twice else None
    actual = linfuse.matmul(x, y.T, scale_a=scale_a, scale_b=scale_b, out_dtype=torch.float16)
    expected = x.double() @ y.double().T * scale_a * (scale_b if scaled_twice else 1)
    assert_within(actual, expected, 1e-3, torch.float16)


@pytest.mark.parametrize("shapes", tvm_cases.NARROW)
def test_bfloat16_to_float32(device, shapes):
    x, y = (below_five(shape).to(device) for shape in shapes)
    actual = linfuse.matmul(x.bfloat16(), y.bfloat16().mT, out_dtype=torch.float32)
    assert_within(actual, x.double() @ y.double().mT, 1e-2, torch.float32)
