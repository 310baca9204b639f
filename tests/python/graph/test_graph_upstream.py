"""The 56 cases of TVM's cuBLAS offload, at its tolerances, with the offload asserted."""

import pytest
import torch
import tvm_cases
from bounds import ACTIVATIONS
from tvm_cases import bound, stored

from linfuse.graph import Executor, Graph, Program

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
HALF, FLOAT, INT8, INT32 = torch.float16, torch.float32, torch.int8, torch.int32
SCALE = torch.tensor(0.34786, dtype=HALF)

each_target = pytest.mark.parametrize("target", ["cublas", "native"])


def product(x_shape, y_shape, transposed, dtype, out_dtype):
    """`y_shape` is as stored."""
    graph = Graph()
    x, y = graph.input("x", x_shape, dtype), graph.input("y", y_shape, dtype)
    return graph, graph.matmul(x, graph.transpose(y) if transposed else y, out_dtype)


def dequantized(graph, value, scale, zero):
    return graph.dequantize(value, graph.constant(scale), graph.constant(zero), dtype=HALF)


def multiplied(graph, value):
    scales = graph.multiply(graph.input("sa", (1,), FLOAT), graph.input("sb", (1,), FLOAT))
    return graph.cast(graph.multiply(value, scales), HALF)


def check_offloaded(graph, result, target, pattern, inputs, expected, tolerance):
    graph.output(result)
    program = Program(graph, target, device=inputs[0].device)
    (partition,) = program.partitions
    assert program.leftovers == ()
    assert target == "native" or partition.pattern == "cublas.matmul" + pattern
    (actual,) = Executor(program)(*inputs)
    assert actual.dtype == result.dtype
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def below_five(*shape, dtype=FLOAT, device):
    return (5 * torch.rand(shape)).to(dtype).to(device)


def check_group_a_or_b(device, target, dtypes, x_shape, y_shape, transposed, has_bias, activation):
    y_shape = stored(y_shape, transposed)
    graph, result = product(x_shape, y_shape, transposed, *dtypes)
    inputs = [torch.randn(bound(shape)).to(device, dtypes[0]) for shape in (x_shape, y_shape)]
    expected = inputs[0].double() @ (inputs[1].mT if transposed else inputs[1]).double()
    if has_bias:
        result = graph.add(result, graph.input("bias", result.shape[-1:], dtypes[1]))
        inputs.append(torch.randn(result.shape[-1]).to(device, dtypes[1]))
        expected += inputs[-1]
    if activation:
        result = graph.activation(result, activation)
    pattern = "_transposed" * transposed + "_bias" * has_bias + f"_{activation}" * bool(activation)
    check_offloaded(graph, result, target, pattern, inputs, ACTIVATIONS[activation](expected), 1e-2)


@each_target
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize("case", tvm_cases.FLOATING, ids=str)
def test_a_floating_point(device, target, case, dtype):
    check_group_a_or_b(device, target, (dtype, dtype), *case)


@each_target
@pytest.mark.parametrize("case", tvm_cases.INT8, ids=str)
def test_b_int8(device, target, case):
    check_group_a_or_b(device, target, (INT8, INT32), *case, False, None)


@each_target
@pytest.mark.parametrize(
    ("shapes", "dtype", "out_dtype"),
    [
        *zip(tvm_cases.NARROW, [E4M3] * 3, [FLOAT, HALF, FLOAT], strict=True),
        *((shapes, torch.bfloat16, FLOAT) for shapes in tvm_cases.NARROW),
    ],
)
def test_c_fp8_and_bfloat16(device, target, shapes, dtype, out_dtype):
    graph, result = product(*shapes, True, dtype, out_dtype)
    drawn = [below_five(*shape, device=device) for shape in shapes]
    inputs = [tensor.to(dtype) for tensor in drawn]
    x, y = (tensor.float() for tensor in (inputs if dtype == E4M3 else drawn))
    expected, tolerance = (x @ y.mT).to(out_dtype).double(), 1e-3 if dtype == E4M3 else 1e-2
    check_offloaded(graph, result, target, "_transposed", inputs, expected, tolerance)


@each_target
@pytest.mark.parametrize("form", ["dequantize", "multiply"])
def test_c_scaled_fp8(device, target, form):
    shapes = tvm_cases.NARROW[0]
    graph, result = product(*shapes, True, E4M3, FLOAT)
    inputs = [below_five(*shape, dtype=E4M3, device=device) for shape in shapes]
    expected = inputs[0].double() @ inputs[1].double().T
    if form == "dequantize":
        result = dequantized(graph, result, SCALE, torch.zeros((), dtype=HALF))
        expected *= 0.347900390625
    else:
        result = multiplied(graph, result)
        inputs += [below_five(1, device=device), below_five(1, device=device)]
        expected *= inputs[2].double() * inputs[3]
    check_offloaded(graph, result, target, f"_transposed_{form}", inputs, expected, 1e-3)


def halves(value, *shape):
    return torch.full(shape, value, dtype=HALF)


def with_addend(*shape):
    return lambda graph, value: graph.add(value, graph.input("bias", shape, value.dtype))


def with_dequantize(scale, zero):
    return lambda graph, value: dequantized(graph, value, scale, zero)


# Types; M, N, K; transposed; what follows; the pattern offloaded; the reason for the rest.
PARTITIONING = [
    (E4M3, FLOAT, (15, 64, 32), True, None, "_transposed", None),
    (E4M3, E4M3, (15, 64, 32), True, None, "_transposed", None),
    (E4M3, E5M2, (15, 64, 32), True, None, None, "cannot give float8_e5m2"),
    (E4M3, FLOAT, (16, 32, 60), True, None, None, "K is 60"),
    (E4M3, FLOAT, (16, 30, 64), True, None, None, "the result float32[16, 30]"),
    (E4M3, HALF, (16, 8, 16), True, None, "_transposed", None),
    (E4M3, HALF, (16, 16, 16), False, None, None, "needs a transposed weight"),
    *(
        (E4M3, FLOAT, (16, 64, 32), True, with_dequantize(*constants), *outcome)
        for constants, outcome in [
            ((halves(2), halves(0)), ("_transposed_dequantize", None)),
            ((halves(2), halves(1)), ("_transposed", "not a constant 0")),
            ((halves(2, 64), halves(2, 64)), ("_transposed", "constants with no axes")),
        ]
    ),
    (E4M3, FLOAT, (32, 64, 128), True, multiplied, "_transposed_multiply", None),
    (HALF, HALF, (16, 32, 32), False, with_addend(16, 32), "", "not a vector"),
    (INT8, INT32, (16, 8, 32), False, None, "", None),
    (INT8, INT32, (16, 8, 33), False, None, None, "K is 33"),
    (INT8, INT32, (16, 9, 32), False, None, None, "last axis 9"),
    (INT8, INT32, (16, 8, 32), False, with_addend(8), "", "int8 takes no bias"),
]


@pytest.mark.parametrize("case", PARTITIONING)
def test_d_partitioning(case):
    dtype, out_dtype, (m, n, k), transposed, follow, pattern, reason = case
    graph, result = product((m, k), stored((k, n), transposed), transposed, dtype, out_dtype)
    result = follow(graph, result) if follow else result
    graph.output(result)
    program = Program(graph, "cublas", bind_constants=False)
    patterns = [partition.pattern for partition in program.partitions]
    assert patterns == ([] if pattern is None else ["cublas.matmul" + pattern])
    if reason is None:
        assert (program.leftovers, program.refusals) == ((), ())
    else:
        assert program.leftovers[-1] == result
        assert pattern is None or len(program.leftovers) == 1
        assert any(
            refusal.node == result and reason in refusal.reason for refusal in program.refusals
        )


@each_target
def test_e_the_chain_is_captured_and_replayed(device, target):
    graph = Graph()
    value = graph.input("x", (16, 16), HALF)
    for name in "w0", "w1", "w2":
        value = graph.matmul(value, graph.input(name, (16, 16), HALF))
    graph.output(value)
    program = Program(graph, target, device=device)
    assert (len(program.partitions), program.leftovers) == (3, ())

    executor = Executor(program, cuda_graphs=1)
    weights = [torch.rand(16, 16).to(device, HALF) for _ in range(3)]
    inputs = [torch.rand(16, 16).to(device, HALF) for _ in range(3)]
    results = [executor(x, *weights)[0] for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        expected = torch.linalg.multi_dot([tensor.double() for tensor in (x, *weights)])
        torch.testing.assert_close(result.double(), expected, rtol=1e-2, atol=1e-2)
    statistics = executor.statistics()
    assert (statistics.captures, statistics.replays) == ((1, 2) if device == "cuda" else (0, 0))
