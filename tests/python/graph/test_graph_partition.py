import random

import pytest
import torch
from traced import Traced

from linfuse.graph import Executor, Graph, Program

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def patterns(program):
    return [partition.pattern for partition in program.partitions]


def assert_wholly(program, *expected):
    assert (patterns(program), program.leftovers) == (list(expected), ()), str(program)


def assert_refused(program, node, reason):
    assert any(r.node == node and reason in r.reason for r in program.refusals), str(program)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("weights", ["inputs", "constants", "codes"])
def test_a_decoder_layer_with_adapters_is_four_calls(device, dtype, tokens, weights):
    t = Traced(device, dtype, tokens)
    make = {"inputs": t.input, "constants": t.constant, "codes": t.codes}[weights]

    def layer(x, n, bias=False, adapted=True):
        y = t.linear(x, make(n, x.shape[-1]))
        y = t.add(y, t.input(n)) if bias else y
        return t.add(t.lora(x, n), y) if adapted else y

    x = t.input("m", 64)
    q, k, v = layer(x, 64, bias=True), layer(x, 32, adapted=False), layer(x, 32, bias=True)
    hidden = t.add(x, layer(q, 64))
    gate, up = layer(hidden, 96), layer(hidden, 96, bias=True)
    t.output(t.add(layer(t.multiply(up, t.activation(gate)), 64), hidden), k, v)
    kind = "quantized_" * (weights == "codes")
    program = t.check()
    assert_wholly(program, "sibling_layers", kind + "layer", kind + "gated_layer", kind + "layer")
    assert program.refusals == ()


def test_a_float32_adapter_on_a_16_bit_layer_is_fused(device):
    t = Traced(device, torch.bfloat16)
    x = t.input(2, "m", 40)
    total = t.add(t.linear(x, t.input(24, 40)), t.lora(t.cast(x, torch.float32), 24, rank=3))
    t.output(t.activation(t.cast(total, torch.bfloat16), "gelu_tanh"))
    assert_wholly(t.check(), "layer")


def test_what_cublas_refuses_is_native(device):
    t = Traced(device)
    sums = t.matmul(t.input("m", 33, dtype=torch.int8), t.input(33, 9, dtype=torch.int8))
    t.output(t.add(sums, t.constant(data=torch.arange(9, dtype=torch.int32))))
    sums = t.linear(t.input("m", 33, dtype=torch.int8), t.input(9, 33, dtype=torch.int8))
    scaled = t.multiply(t.multiply(t.cast(sums, torch.float32), t.input(9)), t.input("m", 1))
    t.output(t.activation(t.add(scaled, t.input(1, 9))))
    t.output(t.matmul(t.transpose(t.input(7, "m")), t.input(3, 7, 2)))
    assert_wholly(t.check(), "matmul", "matmul", "matmul")
    assert t.check("cublas").partitions == ()


@pytest.mark.parametrize("target", ["native", "cublas"])
@pytest.mark.parametrize("addend", [(8,), (1, 8), (8, 1), (8, 8), (1,), (), (2, 8, 8), (1, 1, 8)])
def test_only_a_row_is_taken_for_a_bias(device, target, addend):
    t = Traced(device)
    total = t.add(t.input(*addend), t.linear(t.input(8, 8), t.input(8, 8)))
    t.output(total)
    program = t.check(target)
    fused = addend in [(8,), (1, 8)] or (addend, target) == ((8, 8), "native")
    assert program.leftovers == (() if fused else (total,))
    assert [refusal.node for refusal in program.refusals[:1]] == list(program.leftovers)


@pytest.mark.parametrize("target", ["native", "cublas"])
@pytest.mark.parametrize("other_use", ["output", "opaque", "same node"])
def test_a_value_that_is_used_elsewhere_is_not_fused(target, other_use):
    t = Traced()
    product = t.linear(t.input(1, 8), t.input(8, 8))
    total = t.add(product, product if other_use == "same node" else t.input(8))
    t.output(total, {"output": product, "opaque": t.tanh(product), "same node": total}[other_use])
    program = t.check(target)
    assert program.partitions[0].outputs == (product,)
    assert_refused(program, total, f"%{product.index} (matmul) is used elsewhere")


def test_siblings_that_would_make_a_cycle_stay_apart():
    t = Traced()
    x = t.input(8, 8)
    first = t.linear(x, t.input(8, 8))
    second = t.linear(x, t.tanh(first))
    t.output(second)
    program = t.check()
    assert patterns(program) == ["layer", "layer"]
    assert_refused(program, second, "(opaque tanh) is not ready before")


def test_no_work_moves_across_a_node_with_effects():
    t = Traced()
    x = t.input("m", 8)
    first = t.linear(x, t.input(8, 8))
    t.tanh(x, has_effects=True)
    activated, second = t.activation(first), t.linear(x, t.input(8, 8))
    t.output(activated, second)
    program = t.check()
    assert_refused(program, activated, "a node with effects")
    assert_refused(program, second, "a node with effects")


def test_more_siblings_than_a_call_takes():
    t = Traced()
    x = t.input("m", 8)
    t.output(*(t.linear(x, t.input(n, 8)) for n in range(1, 11)))
    assert [len(partition.outputs) for partition in t.check().partitions] == [8, 2]


def test_an_integer_factor_wraps_as_it_would_unfused():
    graph = Graph()
    x = graph.constant(torch.full((2, 64), 127, dtype=torch.int8))
    factor = torch.tensor([5000], dtype=torch.int32)
    scaled = graph.multiply(graph.matmul(x, graph.transpose(x)), graph.constant(factor))
    graph.output(graph.cast(scaled, torch.float32))
    assert (Executor(Program(graph))()[0] == (64 * 127 * 127 * factor).float()).all()


def test_a_rounding_on_the_way_is_kept():
    t = Traced(dtype=torch.bfloat16)
    wide = {"dtype": torch.float32}
    narrowed = t.cast(t.linear(t.input("m", 8, **wide), t.input(8, 8, **wide)), torch.bfloat16)
    result = t.activation(narrowed)
    t.output(result)
    assert_refused(t.check(), result, "(cast) rounds to bfloat16")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"axis": 1}, "its scales vary along K"),
        ({"zero": torch.full((8,), 0.5)}, "zero points whole numbers"),
        ({"bind_constants": False}, "not a bound constant"),
    ],
)
def test_codes_that_cannot_be_packed_are_dequantised(change, reason):
    t = Traced()
    codes, scale = t.constant(8, 8, dtype=torch.int8), t.constant(8)
    zero, axis = t.constant(data=change.get("zero", torch.zeros(8))), change.get("axis", 0)
    weight = t.graph.dequantize(codes, scale, zero, axis=axis)
    along = (slice(None), None) if axis == 0 else slice(None)
    t.exact[weight] = (t.exact[codes] - t.exact[zero][along]) * t.exact[scale][along]
    result = t.linear(t.input("m", 8), weight)
    t.output(result)
    program = t.check(bind_constants=change.get("bind_constants", True))
    assert program.leftovers == (weight,)
    assert_refused(program, result, reason)


@pytest.mark.parametrize("bind", [False, True])
def test_constants_are_bound_into_a_partition_on_request(bind):
    t = Traced()
    x, weight = t.input("m", 8), t.constant(8, 4)
    t.output(t.matmul(x, weight))
    (partition,) = t.check("cublas", bind_constants=bind).partitions
    assert (partition.inputs, partition.constants) == (
        ((x,), (weight,)) if bind else ((x, weight), ())
    )


@pytest.mark.parametrize(
    ("x", "y", "swap", "reason"),
    [
        ((4, "k"), ("k", 8), None, "K is the symbol k"),
        ((4, 8), (3, 8, 8), None, "batches"),
        ((2, 1, 4, 8), (1, 2, 8, 8), None, "batches"),
        ((8, 4, 8), (8, 8, 8), (0, 2), "not of its last two axes"),
    ],
)
def test_the_other_rules_of_cublas(x, y, swap, reason):
    graph = Graph()
    a, b = graph.input("x", x, torch.float16), graph.input("y", y, torch.float16)
    result = graph.matmul(a, graph.transpose(b, *swap) if swap else b)
    graph.output(result)
    assert_refused(Program(graph, "cublas"), result, reason)


def random_graph(seed, device):
    """All widths are 8, as the rows may be, so that any addend broadcasts in some way."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows = draw.choice([1, 8, "m"])
    t = Traced(device, tokens=draw.choice([1, 8, 40]))
    values = [t.input(rows, 8)]

    def recent():
        return values[-1] if draw.random() < 0.7 else draw.choice(values[-6:])

    def source(*shape):
        return (t.input if "m" in shape else draw.choice([t.input, t.constant]))(*shape)

    def small():
        return source(*draw.choice([(8,), (8,), (1, 8), (rows, 1), (rows, 8), (1,), ()]))

    def product(x):
        weight = draw.choice([source] * 3 + [lambda *s: t.codes(*s, draw.random() < 0.5)])(8, 8)
        weight = draw.choice(values) if rows == 8 and draw.random() < 0.15 else weight
        return draw.choice([t.linear, t.linear, t.linear, t.matmul])(x, weight)

    def shuffled(combine, *operands):
        return combine(*draw.sample(operands, 2))

    steps = [
        *[lambda x: product(x)] * 5,
        *[lambda x: shuffled(t.add, x, small())] * 3,
        lambda x: shuffled(t.multiply, x, small()),
        lambda x: shuffled(t.add, x, draw.choice(values)),
        lambda x: shuffled(t.multiply, t.tanh(x), recent()),
        lambda x: shuffled(t.add, product(x), t.lora(draw.choice([x, x, recent()]), 8)),
        lambda x: shuffled(
            t.multiply, t.activation(product(x)), product(draw.choice([x, recent()]))
        ),
        lambda x: t.activation(x, draw.choice(["relu", "silu", "gelu", "gelu_tanh"])),
        lambda x: t.tanh(x, has_effects=draw.random() < 0.3),
        lambda x: t.transpose(x) if rows == 8 else t.cast(x, torch.float32),
    ]
    for _ in range(draw.randint(3, 16)):
        values.append(draw.choice(steps)(recent()))
    inner = [value for value in t.exact if value.dtype == torch.float32]
    t.output(values[-1], *draw.sample(inner, draw.randint(0, 2)), draw.choice(values))
    return t


def test_random_graphs_give_the_same_values_partitioned_and_not(device):
    seen = set()
    for seed in range(400):
        t = random_graph(seed, device)
        assert t.check(None).partitions == ()
        for target in "native", "cublas":
            program = t.check(target, cuda_graphs=seed % 2, bind_constants=seed % 5 > 0)
            seen.update(patterns(program))
            fused = [node for partition in program.partitions for node in partition.nodes]
            assert len({*fused, *program.leftovers}) == len(fused) + len(program.leftovers)
    assert seen >= {"layer", "gated_layer", "quantized_layer", "sibling_layers", "matmul"}
    assert seen >= {"cublas.matmul_bias", "cublas.matmul_transposed_bias"}
