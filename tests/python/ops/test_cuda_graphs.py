import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from exact_layer import ExactLayer, assert_equal

import linfuse


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("tokens", [4, 24, 100])
def test_a_graph_follows_new_ids_and_adapters(gpu, tokens):
    layer = ExactLayer(gpu)
    x, mixed = layer.inputs(tokens)
    ids = torch.full_like(mixed, -1)
    graph, (y, part) = capture(
        lambda: (
            layer.call(x, ids),
            linfuse.add_lora(x.new_zeros(tokens, layer.n), x, layer.pool, ids),
        )
    )

    def assert_replays_right(new_ids):
        ids[:] = new_ids
        graph.replay()
        assert_equal(y, layer.expected(x, ids))
        assert_equal(part, layer.adapter_part(x, ids))

    assert_replays_right(mixed)
    assert_replays_right(-1)
    layer.load(1, 32)
    assert_replays_right(mixed)
    layer.load(3, 5)
    assert_replays_right(3)


@pytest.mark.parametrize("tokens", [4, 100])
def test_a_graph_outlives_its_thread_and_other_graphs(gpu, tokens):
    layer = ExactLayer(gpu)
    x, ids = layer.inputs(tokens)
    with ThreadPoolExecutor(1) as thread:
        graphs = [thread.submit(capture, lambda: layer.call(x, ids)).result() for _ in range(2)]
    del graphs[0]
    layer.call(*layer.inputs(2000))
    torch.cuda.empty_cache()
    [(graph, y)] = graphs
    x.neg_()
    graph.replay()
    assert_equal(y, layer.expected(x, ids))


def test_the_first_call_of_a_process_can_be_captured(gpu):
    script = """
import torch
from exact_layer import ExactLayer, assert_equal
layer = ExactLayer("cuda")
x, ids = layer.inputs(100)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = layer.call(x, ids)
graph.replay()
assert_equal(y, layer.expected(x, ids))
"""
    support = Path(__file__).parents[1] / "support"
    subprocess.run([sys.executable, "-c", script], cwd=support, check=True)


def test_a_call_waits_for_its_input_while_another_stream_makes_thousands(gpu):
    """Calls take turns with the words that tell a GEMM when its input is ready."""
    layer = ExactLayer(gpu)
    source, ids = layer.inputs(100)
    expected = layer.expected(source, ids).to(source)
    x, wrong = torch.empty_like(source), source.new_zeros((), dtype=torch.int64)
    deep_x, deep_w = source.new_zeros(100, 2**18), source.new_zeros(layer.k, 2**18)

    def after_a_slow_layer():
        x.fill_(torch.nan)
        linfuse.linear(deep_x, deep_w, residual=source, out=x)
        wrong.add_((layer.call(x, ids) != expected).sum())

    waiting, _ = capture(after_a_slow_layer)
    busy, others = capture(lambda: [layer.call(source, ids) for _ in range(1500)])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            busy.replay()
    for _ in range(300):
        waiting.replay()
    torch.cuda.synchronize()
    assert wrong == 0
    assert (torch.stack(others) == expected).all()


def test_calls_are_ordered_on_the_current_stream(gpu):
    layer = ExactLayer(gpu)
    source, ids = layer.inputs(4)
    x = torch.zeros_like(source)
    layer.call(x, ids)  # loading a kernel for the first time may synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.copy_(source)
        y = layer.call(x, ids).cpu()
    assert_equal(y, layer.expected(source, ids))
