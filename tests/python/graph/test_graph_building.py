import copy
import pickle

import pytest
import torch

from linfuse.graph import Executor, Graph, Program

HALF = torch.float16


def small_graph():
    graph = Graph()
    x, w = graph.input("x", ("tokens", 8), HALF), graph.constant(torch.ones(4, 8, dtype=HALF))
    y = graph.activation(graph.matmul(x, graph.transpose(w)), "relu")
    graph.output(graph.opaque('"norm"', [graph.multiply(y, graph.constant(2))], y.shape, HALF))
    return graph


def test_a_graph_and_its_program_print_readably():
    assert str(small_graph()).splitlines()[:5] == [
        "%0 = input x : float16[tokens, 8]",
        "%1 = constant : float16[4, 8]",
        "%2 = transpose(%1, axes 0 and 1) : float16[8, 4]",
        "%3 = matmul(%0, %2) : float16[tokens, 4]",
        "%4 = relu(%3) : float16[tokens, 4]",
    ]
    assert str(Program(small_graph())).splitlines()[3:] == [
        "%4 = layer(%0) with %1 {",
        "  %3 = matmul(%0, %2) : float16[tokens, 4]",
        "  %4 = relu(%3) : float16[tokens, 4]",
        "}",
        "%6 = multiply(%4, %5) : float16[tokens, 4]",
        '%7 = opaque "norm"(%6) : float16[tokens, 4]',
        "return %7",
        "# %6 (multiply) is not fused: no pattern has this step in this place",
    ]


def test_graphviz_has_each_edge_and_a_cluster_for_each_partition():
    graph = small_graph()
    assert graph.graphviz().count("->") == 7
    assert r'label="%7 opaque \"norm\"\nfloat16[tokens, 4]"' in graph.graphviz()
    assert 'subgraph cluster_4 { label="layer"; n3; n4; }' in Program(graph).graphviz()


@pytest.mark.parametrize(
    "dtypes",
    [(HALF, torch.bfloat16), (torch.int8, torch.int32), (torch.int64, HALF), (HALF, torch.float32)],
)
@pytest.mark.parametrize("shapes", [((3, 1), (4,)), ((), (2,)), ((2,), ()), ((), ())])
def test_sums_have_the_types_that_pytorch_gives(dtypes, shapes):
    graph, tensors = Graph(), [torch.ones(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True)]
    value, expected = graph.add(*map(graph.constant, tensors)), torch.add(*tensors)
    assert (value.shape, value.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (("b", 1, "m", "k"), (3, "k", 5), ("b", 3, "m", 5)),
        ((4,), (2, 4, 5), (2, 5)),
        ((4,), (4,), ()),
    ],
)
def test_products_broadcast(a, b, expected):
    graph = Graph()
    value = graph.matmul(graph.input("a", a, torch.int8), graph.input("b", b, torch.int8))
    assert (value.shape, value.dtype) == (expected, torch.int32)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x, w: g.matmul(x, w), r"matmul: a is float16\[m, 8\] and b is float16\[4, 8\]"),
        (lambda g, x, w: g.matmul(x, g.constant(1)), "both of one floating type"),
        (lambda g, x, w: g.matmul(w, g.transpose(w), torch.int32), "dtype is int32"),
        (lambda g, x, w: g.add(x, w), "add: .* expected shapes that broadcast"),
        (lambda g, x, w: g.transpose(x, 0, 2), r"axis is 2, expected an axis of float16\[m, 8\]"),
        (lambda g, x, w: g.activation(x, "tanh"), "activation is 'tanh'"),
        (lambda g, x, w: g.activation(g.cast(x, torch.int8), "silu"), "x is int8"),
        (
            lambda g, x, w: g.dequantize(x, w),
            r"scale is float16\[4, 8\], expected no axes or \[8\]",
        ),
        (lambda g, x, w: g.cast(x, torch.float64), "dtype is torch.float64"),
        (lambda g, x, w: g.input("y", (-1,), HALF), "a size is -1"),
        (lambda g, x, w: g.input("y", (1,) * 9, HALF), "the number of axes is 9"),
        (lambda g, x, w: Graph().add(x, x), "is of another graph"),
        (lambda g, x, w: Program(g), "the graph has no output"),
        (lambda g, x, w: Program(g, "tensorrt"), "target is 'tensorrt'"),
    ],
)
def test_mistakes_are_named(build, message):
    graph = Graph()
    x, w = graph.input("x", ("m", 8), HALF), graph.input("w", (4, 8), HALF)
    with pytest.raises(ValueError, match=message):
        build(graph, x, w)


@pytest.mark.parametrize("shape", [3, "mk", iter([2, 3])])
def test_a_shape_is_a_sequence(shape):
    with pytest.raises(TypeError, match="expected sizes and names of sizes"):
        Graph().input("x", shape, HALF)


def one_node_program():
    graph = Graph()
    graph.output(graph.input("x", (1,), HALF))
    return Program(graph)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.input(3, (1,), HALF), "Graph.input: name is 3"),
        (lambda g, x: g.opaque(None, [x], (1,), HALF), "Graph.opaque: name is None"),
        (lambda g, x: g.transpose(x, "m"), "Graph.transpose: an axis is 'm'"),
        (lambda g, x: g.dequantize(x, g.constant(1), axis=None), "dequantize: an axis is None"),
        (lambda g, x: Executor(one_node_program(), cuda_graphs="2"), "cuda_graphs is '2'"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(build, message):
    graph = Graph()
    with pytest.raises(TypeError, match=message):
        build(graph, graph.input("x", ("m", 8), HALF))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_no_copy_shares_the_originals_handle(duplicate):
    for original in Graph(), one_node_program(), Executor(one_node_program()):
        with pytest.raises(TypeError, match=f"^{type(original).__name__}: it cannot be copied"):
            duplicate(original)


def test_a_long_chain_needs_no_deep_stack():
    graph = Graph()
    value, w = graph.input("x", ("m", 8), HALF), graph.input("w", (8, 8), HALF)
    for _ in range(3000):
        value = graph.activation(graph.matmul(value, graph.transpose(w)), "silu")
    graph.output(value)
    assert len(Program(graph).partitions) == 3000
