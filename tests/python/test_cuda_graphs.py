from concurrent.futures import ThreadPoolExecutor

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
