import pytest
import torch
from exact_layer import ExactLayer, assert_equal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import linfuse
from linfuse import _native
from linfuse import _ops as ops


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
    options = x.new_ones(x.shape[-1]) if whole else None, 1e-6, whole
    operands = ops._operands(x, *given, options, None, torch.float32 if whole else None)
    torch.library.opcheck(_native.ops.linear.default, operands)
    torch.library.opcheck(
        _native.ops.linear_out.default, (out, x.clone() if whole else None, None, *operands)
    )


def test_opcheck_of_the_eager_op(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(2, 3)
    spec, codes, scales, *_ = layer.packed("stacked")._eager_operands
    operands = x, f"{spec}2 {layer.pool._eager_spec}", codes, scales, layer.pool._table, ids
    torch.library.opcheck(_native.ops._eager_linear.lean, operands)
    torch.library.opcheck(_native.ops._eager_linear.default, (*operands, layer.bias))


@pytest.mark.parametrize("spec", ["", "0 0 ", "0 0 0 0 0 -1 0 0 0", "dense ", "0 " * 22])
def test_the_eager_op_refuses_a_spec_that_it_cannot_read(spec):
    with pytest.raises(RuntimeError, match=r"linfuse: spec .*, expected"):
        _native.ops._eager_linear.default(torch.ones(2, 8), spec, torch.ones(4, 8))


def test_a_traced_call_names_its_typed_operands():
    w = linfuse.pack(torch.randn(6, 70).half(), "int4", group_size=32, zero_point=True)
    graphs = []

    def keep(module, _inputs):
        graphs.append(module.graph)
        return module

    torch.compile(lambda x: linfuse.linear(x, w), backend=keep, fullgraph=True)(torch.ones(2, 70))
    (call,) = graphs[0].find_nodes(op="call_function", target=_native.ops.linear.default)
    names = [argument.name for argument in call.target._schema.arguments]
    given = dict(zip(names, call.args, strict=True))
    assert (given["k"], given["group_size"], given["places"]) == (70, 32, None)
    scales = given["scales"].meta["example_value"]
    assert (scales.dtype, len(scales)) == (torch.float16, 6)


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_sees_an_eager_call_as_one_op(device, kind):
    layer = ExactLayer(device)
    x, ids = layer.inputs(3)
    seen = []

    def record(_mode, function, _types, arguments=(), options=None):
        seen.append(function)
        return function(*arguments, **(options or {}))

    hook = "__torch_function__" if kind is TorchFunctionMode else "__torch_dispatch__"
    with torch.no_grad(), type("Recorder", (kind,), {hook: record})():
        y = layer.call(x, ids)
    assert seen == [_native.ops._eager_linear.default]
    assert_equal(y, layer.expected(x, ids))


def test_opcheck_of_add_lora(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(5)
    arguments = layer.integers(5, layer.n), x, *layer.pool._operands, ids, None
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


def test_inductor_compiles_every_form_of_the_op(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(4)
    out = x.new_empty(4, layer.n)

    def function(x, ids, out):
        lean = linfuse.linear(x, layer.weight, adapters=layer.pool, adapter_ids=ids)
        whole = linfuse.linear(x, layer.matrix.chunk(3), layer.bias, out_dtype=torch.float32)
        return lean, whole, linfuse.linear(x, layer.weight, out=out)

    expected = function(x, ids, torch.empty_like(out))
    results = torch.compile(function, fullgraph=True)(x, ids, out)
    assert all(map(torch.equal, (*results, out), (*expected, expected[-1])))
