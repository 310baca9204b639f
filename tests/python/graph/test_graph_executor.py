from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exact_layer import integers
from traced import Traced

from linfuse.graph import Executor, Graph, Program

HALF = torch.float16


def adapted_layer(device, function=torch.abs, cuda_graphs=2):
    """function(relu(x Wᵀ + (x Aᵀ) Bᵀ)) + 1, which is exact on small integers."""
    graph = Graph()
    shapes = {"x": ("m", 32), "w": (16, 32), "a": (2, 32), "b": (16, 2)}
    x, *weights = (graph.input(name, shape, HALF) for name, shape in shapes.items())
    w, a, b = map(graph.transpose, weights)
    total = graph.add(graph.matmul(x, w), graph.matmul(graph.matmul(x, a), b))
    y = graph.opaque("f", [graph.activation(total, "relu")], total.shape, HALF, function)
    graph.output(graph.add(y, graph.constant(1)))
    executor = Executor(Program(graph, device=device), cuda_graphs=cuda_graphs)
    return executor, [integers(*weight.shape, device=device, dtype=HALF) for weight in weights]


def check_run(executor, weights, tokens):
    x = integers(tokens, 32, device=weights[0].device, dtype=HALF)
    w, a, b = (weight.float() for weight in weights)
    (y,) = executor(x, *weights)
    assert torch.equal(y.float(), (x.float() @ (w + b @ a).T).relu() + 1)


def test_weights_are_never_served_stale(device):
    executor, weights = adapted_layer(device)
    for index in range(3):
        check_run(executor, weights, 5)
        weights[index].neg_()
        check_run(executor, weights, 5)
        weights[index] = weights[index].flip(0)
    assert executor.statistics().replays == (3 if device == "cuda" else 0)


def test_the_least_recently_used_capture_makes_room(gpu):
    executor, weights = adapted_layer(gpu)
    for tokens in 1, 40, 1, 0, 1, 40:
        check_run(executor, weights, tokens)
    statistics = executor.statistics()
    assert (statistics.captures, statistics.replays, statistics.cached) == (4, 2, 2)


def test_threads_and_streams_may_share_an_executor(device):
    executor, weights = adapted_layer(device)

    def work(tokens):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(20):
                check_run(executor, weights, tokens)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 3, 50, 7]))


def test_a_run_may_be_part_of_the_caller_s_capture(gpu):
    t = Traced(gpu)
    t.output(t.activation(t.linear(t.input("m", 8), t.constant(8, 8))))
    executor, graph = Executor(Program(t.graph, device=gpu), cuda_graphs=1), torch.cuda.CUDAGraph()
    x = torch.zeros_like(t.inputs[0])
    with torch.cuda.graph(graph):
        (y,) = executor(x)
    x.copy_(t.inputs[0])
    graph.replay()
    torch.testing.assert_close(y, t.exact[t.outputs[0]].float())


def test_only_constants_are_packed_and_each_once(device):
    t = Traced(device)
    x, stored_k_by_n, codes = t.input("m", 64), t.constant(64, 64), t.codes(64, 64)
    for weight in t.input(64, 64), t.constant(64, 64), codes, codes:
        x = t.tanh(t.matmul(t.linear(x, weight), stored_k_by_n))
    t.output(x)
    executor = Executor(t.check(), cuda_graphs=1)
    assert executor.statistics().packed_bytes == 64 * 64 * 4 + 64 * (64 + 4)


def test_buffers_are_reused_by_lifetime(device):
    def buffer_bytes(length):
        t = Traced(device, tokens=256)
        value = t.input("m", 256)
        for _ in range(length):
            value = t.add(t.activation(value), t.input(256))
        t.output(value)
        executor = Executor(t.check())
        executor(*t.inputs)
        return executor.statistics().buffer_bytes

    assert buffer_bytes(20) == buffer_bytes(3) < 3 * 256 * 256 * 4


@pytest.mark.parametrize("cuda_graphs", [0, 1])
def test_outputs_may_be_inputs_constants_views_or_repeated(device, cuda_graphs):
    t = Traced(device)
    x, w = t.input("m", 8), t.input(8, 8)
    y = t.linear(x, w)
    t.output(x, w, t.constant(data=torch.ones(3)), y, t.transpose(y), y)
    t.inputs[:] = [tensor.T.contiguous().T for tensor in t.inputs]
    t.check(cuda_graphs=cuda_graphs)


def test_an_absurd_intermediate_is_refused():
    graph = Graph()
    column = graph.input("column", ("m", 1), torch.float32)
    graph.output(graph.opaque("f", [graph.add(column, graph.transpose(column))], (), HALF, print))
    with pytest.raises(ValueError, match="the sizes overflow"):
        Executor(Program(graph))(torch.ones(1).expand(2**31, 1))


def test_an_opaque_node_s_exception_comes_through_and_the_executor_goes_on(device):
    answers = [KeyError("mine"), torch.zeros(3), None]

    def function(tensor):
        answer = answers.pop(0) if answers else tensor
        if isinstance(answer, Exception):
            raise answer
        return answer

    executor, weights = adapted_layer(device, function)
    for error, message in [
        (KeyError, "mine"),
        (ValueError, r"f returned torch.float32 \[3\], expected torch.float16 \[5, 16\]"),
        (TypeError, "the result of f is a NoneType"),
    ]:
        with pytest.raises(error, match=message):
            check_run(executor, weights, 5)
    check_run(executor, weights, 5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(3, 4)], "got 1 inputs, expected 2"),
        (
            [torch.ones(3, 4).half(), torch.ones(3)],
            r"x is float16\[3, 4\], expected float32\[m, 4\]",
        ),
        ([torch.ones(3, 5), torch.ones(3)], r"x is float32\[3, 5\]"),
        ([torch.ones(3, 4), torch.ones(2)], r"y is float32\[2\], expected float32\[m\] with m = 3"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    graph = Graph()
    graph.output(graph.input("x", ("m", 4), torch.float32), graph.input("y", ("m",), torch.float32))
    with pytest.raises(ValueError, match=message):
        Executor(Program(graph))(*inputs)


@pytest.mark.parametrize(
    ("shape", "function", "message"),
    [((), None, "has no function"), (("n",), print, "has the axis n")],
)
def test_an_opaque_node_that_cannot_run_is_named(shape, function, message):
    graph = Graph()
    graph.output(graph.opaque("f", [], shape, HALF, function))
    with pytest.raises(ValueError, match=rf"%0 \(opaque f\) {message}"):
        Executor(Program(graph))
