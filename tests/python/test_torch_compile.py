import pytest
import torch
from exact_layer import ExactLayer, assert_equal
from torch._dynamo.testing import CompileCounterWithBackend

import linfuse
from linfuse import _native, ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("whole", [False, True], ids=["dense_parts", "whole_layer"])
def test_opcheck_of_linear(device, whole):
    layer = ExactLayer(device)
    x, ids = layer.inputs(2, 3)
    out = layer.integers(2, 3, layer.n // 2)
    if whole:
        given = layer.packed("stacked"), layer.bias, "silu", layer.pool, ids, out.clone(), None
    else:
        given = list(layer.matrix.chunk(2)), None, None, None, None, None, "stacked"
    arguments = ops._arguments(x, *given, None)
    torch.library.opcheck(
        _native.ops.linear.default, (*arguments, torch.float32 if whole else None)
    )
    torch.library.opcheck(_native.ops.linear_out.default, (*arguments, out))


def test_opcheck_of_add_lora(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(5)
    arguments = layer.integers(5, layer.n), x, layer.pool._table, layer.pool._spec, ids, None
    torch.library.opcheck(_native.ops.add_lora.default, arguments)


def test_new_token_counts_and_adapters_do_not_recompile(device):
    layer = ExactLayer(device)

    def function(x, ids):
        y = layer.call(x, ids, activation="relu", out_dtype=torch.float32) * 2
        linfuse.add_lora(y, x, layer.pool, ids)
        return linfuse.linear(x, layer.matrix, residual=y, out=y)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for tokens, rank in (5, 8), (9, 32), (70, 1):
        layer.load(1, rank)
        x, ids = layer.inputs(tokens)
        base = x.cpu().double() @ layer.matrix.cpu().double().T
        expected = 2 * layer.expected(x, ids).relu() + layer.adapter_part(x, ids) + base
        assert_equal(compiled(x, ids), expected)
    assert counter.frame_count == 1


def test_a_compiled_module_with_parameters_runs_under_no_grad(device):
    layer = ExactLayer(device)
    layer.weight = torch.nn.Parameter(layer.matrix)
    x, ids = layer.inputs(4)
    with torch.no_grad():
        y = torch.compile(layer.call, backend="aot_eager", fullgraph=True)(x, ids)
    assert_equal(y, layer.expected(x, ids))
