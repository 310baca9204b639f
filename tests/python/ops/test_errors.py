"""Each refusal has the right type, and names the operation, the argument and what came."""

import re

import pytest
import torch
from exact_layer import ExactLayer, assert_equal

from linfuse import AdapterPool, add_lora, explain, linear, pack, pack_quantized
from linfuse.nn import Linear

X, W, Y = torch.ones(2, 8), torch.ones(4, 8), torch.ones(2, 4)
A, B = torch.ones(2, 8), torch.ones(4, 2)
CODES, SCALES = W.to(torch.int8), torch.ones(4)
IDS = torch.tensor([-1, -1])
POOL = AdapterPool(8, 4, slots=2)

WRONG_VALUES = {
    "linear: x has shape [2, 4], expected [..., 8]": lambda: linear(Y, W),
    "linear: x has dtype Double, expected float32": lambda: linear(X.double(), W),
    "linear: weight is float16, expected float32 like x": lambda: linear(X, W.half()),
    "linear: weight has shape [8], expected 2 axes": lambda: linear(X, W[0]),
    "linear: weight has 0 matrices, expected 1 to 8": lambda: linear(X, []),
    "linear: weight has 9 matrices, expected 1 to 8": lambda: linear(X, [W] * 9),
    "linear: gate is 'up', expected one of None, ": lambda: linear(X, W, gate="up"),
    "linear: got only adapters, expected both": lambda: linear(X, W, adapters=POOL),
    "linear: weight has 3 rows, expected an even": lambda: linear(X, W[:3], gate="stacked"),
    "linear: bias has shape [2, 4], expected [4]": lambda: linear(X, W, Y),
    "linear: activation is 'tanh', expected one of None, ": lambda: linear(X, W, activation="tanh"),
    "linear: gate is 'stacked', expected the Weight's": lambda: linear(X, pack(W), gate="stacked"),
    "linear: residual has shape [4], expected [2, 4]": lambda: linear(X, W, residual=SCALES),
    "linear: got only adapter_ids, expected both": lambda: linear(X, W, adapter_ids=IDS),
    "linear: out overlaps x": lambda: linear(X, W, out=X[:, :4]),
    "linear: out is torch.float32, expected": lambda: linear(X, W, out=Y, out_dtype=torch.half),
    "linear: out is int32, expected float32": lambda: linear(X, W, out_dtype=torch.int32),
    "linear: out is a broadcast or": lambda: linear(X, W, out=torch.ones(2, 1).expand(2, 4)),
    "linear: out is a broadcast or overlapping view": lambda: linear(
        X, W, out=torch.ones(9).as_strided((2, 4), (2, 2))
    ),
    "linear: kernel is 'fast', expected one of": lambda: explain(X, W, kernel="fast"),
    "add_lora: y has shape [4, 2], expected [2, 4]": lambda: add_lora(B, X, POOL, IDS),
    "add_lora: adapter_ids has shape [1], expected one id": lambda: add_lora(Y, X, POOL, IDS[:1]),
    "add_lora: adapters is float32, expected float16": lambda: add_lora(Y, X.half(), POOL, IDS),
    "linear: only some tensors are on the meta": lambda: linear(X, W.to("meta")),
    "linear: only some tensors are on": lambda: linear(X, W, SCALES.to("meta"), out=Y),
    "add_lora: only some tensors are on the meta": lambda: add_lora(Y, X, POOL, IDS.to("meta")),
    "pack: device is 'gpu', expected a CPU or CUDA device": lambda: pack(W, device="gpu"),
    "AdapterPool: dtype is 'float16', expected": lambda: AdapterPool(8, 4, dtype="float16"),
    "pack: format is 'int3', expected one of": lambda: pack(W, "int3"),
    "pack: weight has a NaN or an infinity in row 0": lambda: pack(W / 0, "int8"),
    "pack: device is meta, expected a CPU or CUDA device": lambda: pack(W, device="meta"),
    "pack_quantized: codes is float32, expected int8": lambda: pack_quantized(W, SCALES),
    "pack_quantized: scales has shape [4, 2], expected [4, 1]": lambda: pack_quantized(CODES, B),
    "pack_quantized: zeros is 0.5 in row 0": lambda: pack_quantized(CODES, SCALES, SCALES / 2),
    "dequantize: dtype is torch.int8, expected": lambda: pack(W).dequantize(torch.int8),
    "unpack_codes: weight is dense": lambda: pack(W).unpack(),
    "AdapterPool: max_rank is 1025, expected 1 to 1024": lambda: AdapterPool(8, 4, max_rank=1025),
    "AdapterPool: slots is 9223372036854775808": lambda: AdapterPool(8, 4, slots=2**63),
    "AdapterPool.load: slot is 2, expected 0 to 1": lambda: POOL.load(2, A, B),
    "AdapterPool.load: a has 2 entries, expected one for each": lambda: POOL.load(0, [A, A], B),
    "AdapterPool.load: slice 0 has one of a and b": lambda: POOL.load(0, A, None),
    "AdapterPool.load: b[0] has shape [2, 4], expected [4, 2]": lambda: POOL.load(0, A, B.T),
    "AdapterPool.unload: slot is -1, expected 0 to 1": lambda: POOL.unload(-1),
}

WRONG_TYPES = {
    "linear: x is a list, expected a tensor": lambda: linear([1.0], W),
    "linear: w holds a str, expected a Weight": lambda: linear(X, "w"),
    "linear: bias is a float, expected a tensor": lambda: linear(X, W, 1.0),
    "linear: adapters is a dict, expected an AdapterPool": lambda: linear(X, W, adapters={}),
    "linear: out_dtype is 'half', expected a torch.dtype": lambda: linear(X, W, out_dtype="half"),
    "linear: kernel is 3, expected a kernel's name": lambda: linear(X, W, kernel=3),
    "add_lora: adapter_ids is a list, expected a tensor": lambda: add_lora(Y, X, POOL, [0, 0]),
    "pack: weight is a list, expected a tensor": lambda: pack([[1.0]]),
    "pack: zero_point is 'no', expected True or False": lambda: pack(X, "int8", zero_point="no"),
    "AdapterPool.load: scale is tensor([1., 1.]), expected a number": lambda: POOL.load(
        0, A, B, torch.ones(2)
    ),
    "AdapterPool: k is 8.0, expected an integer": lambda: AdapterPool(8.0, 4),
    "AdapterPool.load: scale is None, expected a number": lambda: POOL.load(0, A, B, None),
}


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_a_wrong_value(message):
    with pytest.raises(ValueError, match=f"^{re.escape(message)}"):
        WRONG_VALUES[message]()


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_a_wrong_type(message):
    with pytest.raises(TypeError, match=f"^{re.escape(message)}"):
        WRONG_TYPES[message]()


def test_tensors_on_different_devices(gpu):
    with pytest.raises(ValueError, match="linear: weight is on cpu, expected cuda:0"):
        linear(X.to(gpu), W)
    with pytest.raises(ValueError, match="add_lora: adapter_ids is on cpu, expected cuda:0"):
        add_lora(Y.to(gpu), X.to(gpu), AdapterPool(8, 4, device=gpu), IDS)


@pytest.mark.parametrize("tracked", ["x", "weight", "bias", "residual"])
def test_a_forward_pass_works_with_gradients_enabled_and_backward_raises(device, tracked):
    layer = ExactLayer(device)
    layer.weight = layer.matrix
    (x, ids), residual = layer.inputs(3), layer.integers(3, layer.n)
    expected = layer.expected(x, ids) + residual.cpu()
    tensors = {"x": x, "weight": layer.weight, "bias": layer.bias, "residual": residual}
    tensors[tracked].requires_grad_()
    y = layer.call(x, ids, residual=residual)
    assert_equal(y.detach(), expected)
    with pytest.raises(RuntimeError, match="linear: linfuse is for inference"):
        y.sum().backward()


@pytest.mark.parametrize(
    "write",
    [lambda y: linear(X, W, out=y), lambda y: add_lora(y, X, POOL, IDS)],
    ids=["linear", "add_lora"],
)
def test_autograd_notices_that_a_saved_tensor_was_overwritten(write):
    y = Y.clone()
    loss = (torch.ones_like(y, requires_grad=True) * y).sum()
    write(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_layer_exports_only_without_its_pool():
    layer = Linear(W, adapters=POOL)
    assert torch.equal(torch.export.export(layer, (X,)).module()(X), layer(X))
    with pytest.raises(RuntimeError, match="linear: a call with adapters can't be exported"):
        torch.export.export(layer, (X, IDS), strict=False)


def test_writing_in_place_is_refused_only_while_gradients_are_tracked(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3)
    x.requires_grad_()
    y = x.new_zeros(3, layer.n)
    with pytest.raises(RuntimeError, match=r"linear: .* call it under torch\.no_grad"):
        layer.call(x, ids, out=y)
    with pytest.raises(RuntimeError, match=r"add_lora: .* call it under torch\.no_grad"):
        add_lora(y, x, layer.pool, ids)
    assert not y.any()
    with torch.no_grad():
        assert_equal(add_lora(y, x, layer.pool, ids), layer.adapter_part(x, ids))
    with torch.inference_mode():
        assert_equal(layer.call(x, ids, out=y), layer.expected(x, ids))


def test_forward_mode_gradients_are_refused():
    x, w = torch.ones(2, 8), torch.ones(4, 8)
    with pytest.raises(RuntimeError, match="computes no gradients"):
        torch.func.jvp(lambda value: linear(value, w), (x,), (x,))
