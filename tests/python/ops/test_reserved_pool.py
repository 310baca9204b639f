"""Pools with reserved memory, and `set`."""

import math

import pytest
import torch
from exact_layer import ExactLayer, assert_equal, integers

import linfuse

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 7, 40, 300])
@pytest.mark.parametrize(("k", "widths"), [(256, (128, 64)), (37, (5, 1, 19)), (64, (8,) * 19)])
def test_each_call_sees_the_adapter_that_was_set_before_it(device, dtype, tokens, k, widths):
    layer = ExactLayer(device, dtype, k, widths, reserve=True)
    x, ids = layer.inputs(tokens)
    reserved = layer.pool.nbytes
    for rank, skip in (32, None), (1, 0), (9, 1), (16, None):
        layer.load(1, rank, skip)
        assert_equal(layer.call(x, ids, out_dtype=torch.float32), layer.expected(x, ids))
    assert layer.pool.nbytes == reserved


def test_it_reserves_what_the_factors_take_at_the_largest_rank(device):
    options = {"slots": 3, "max_rank": 16, "dtype": torch.float16, "device": device}
    table = linfuse.AdapterPool(256, [128, 64], **options).nbytes
    pool = linfuse.AdapterPool(256, [128, 64], reserve=True, **options)
    assert pool.nbytes == table + 3 * 16 * (2 * 256 + 128 + 64) * 2


@pytest.mark.parametrize("tokens", [3, 20, 40, 300])
@pytest.mark.parametrize("factor", ["a", "b"])
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        (torch.bfloat16, math.nan),
        (torch.bfloat16, 3.4e38),
        (torch.float16, -65520.0),
        (torch.float32, math.inf),
    ],
)
def test_a_bad_value_harms_only_its_own_slice_and_tokens(device, tokens, factor, dtype, bad):
    layer = ExactLayer(device, dtype, 256, (128, 64), reserve=True)
    x, ids = layer.inputs(tokens)
    layer.load(1, 8, skip=1)
    first = {"a": layer.integers(8, 256), "b": layer.integers(128, 8)}
    second = {"a": layer.integers(8, 256).float(), "b": layer.integers(64, 8).float()}
    second[factor][-1, -1] = bad
    layer.pool.set(1, [first["a"], second["a"]], [0 * first["b"], second["b"]])
    others = torch.where(ids == 1, -1, ids)
    poisoned = (ids == 1).cpu()[:, None] & (torch.arange(192) >= 128)

    def check(actual, exact):
        expected = exact.masked_fill(poisoned, math.nan).to(actual.dtype)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)

    check(layer.call(x, ids), layer.expected(x, others))
    added = linfuse.add_lora(x.new_zeros(tokens, 192), x, layer.pool, ids)
    check(added, layer.adapter_part(x, others))
    layer.load(1, 8)
    assert_equal(layer.call(x, ids), layer.expected(x, ids))


def test_the_largest_value_that_rounds_to_a_finite_one_is_kept(device):
    pool = linfuse.AdapterPool(1, 1, dtype=torch.float16, device=device, reserve=True)
    one = torch.ones(1, 1, dtype=torch.float16, device=device)
    pool.set(0, one, torch.full((1, 1), 65519.0, device=device))
    assert linfuse.add_lora(0 * one, one, pool, one.new_zeros(1, dtype=torch.int32)) == 65504


def test_load_and_unload_use_the_reserved_memory(device):
    layer = ExactLayer(device, reserve=True)
    layer.sets = False
    x, ids = layer.inputs(6)
    reserved = layer.pool.nbytes
    layer.pool.unload(1)
    layer.load(1, 32)
    assert_equal(layer.call(x, ids), layer.expected(x, ids))
    a, b = [layer.integers(32, 64)] * 2, [layer.integers(n, 32) for n in layer.widths]
    with pytest.raises(ValueError, match=r"with its gains and biases .* max_rank reserves"):
        layer.pool.load(1, a, b, gain=[layer.integers(32), None])
    assert_equal(layer.call(x, ids), layer.expected(x, ids))
    assert layer.pool.nbytes == reserved


def test_a_refusal_changes_nothing(device):
    layer = ExactLayer(device, widths=(8,) * 10, reserve=True)
    x, ids = layer.inputs(6)
    a, b = [layer.integers(4, 64)] * 9, [layer.integers(8, 4)] * 10
    for slot, last, message in [
        (4, a[0], "slot is 4, expected 0 to 3"),
        (1, layer.integers(33, 64), r"a\[9\] has rank 33"),
        (1, layer.integers(4, 63), r"a\[9\] has shape"),
        (1, None, "slice 9 has one of a and b"),
    ]:
        with pytest.raises(ValueError, match=f"AdapterPool.set: {message}"):
            layer.pool.set(slot, [*a, last], b)
    assert_equal(layer.call(x, ids), layer.expected(x, ids))
    with pytest.raises(ValueError, match="made without reserve"):
        linfuse.AdapterPool(8, 8, device=device).set(0, None, None)


def test_pageable_factors_are_refused(gpu):
    pool = linfuse.AdapterPool(8, 8, device=gpu, reserve=True)
    with pytest.raises(ValueError, match=r"a\[0\] is on cpu, expected .* or in pinned memory"):
        pool.set(0, torch.ones(1, 8), torch.ones(8, 1))


def test_it_neither_waits_nor_allocates_and_keeps_pinned_factors_until_they_are_read(gpu):
    pool = linfuse.AdapterPool(64, 32, dtype=torch.float32, device=gpu, reserve=True)
    a, b = (integers(*shape, device="cpu", dtype=torch.float32) for shape in ((8, 64), (32, 8)))
    pool.set(0, a.pin_memory(), b.pin_memory())  # CUDA waits while it loads a kernel
    spare = [each.pin_memory() for each in (a, b) for _ in range(4)]  # and while it pins
    del spare
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(1 << 30)
    pool.set(1, a.pin_memory(), b.pin_memory())
    intruders = [torch.zeros_like(each).pin_memory() for each in (a, b) for _ in range(2)]
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    x, ids = torch.eye(64, device=gpu), torch.ones(64, dtype=torch.int32, device=gpu)
    assert_equal(linfuse.add_lora(x.new_zeros(64, 32), x, pool, ids), (b @ a).T)
    del intruders


@pytest.mark.parametrize("tokens", [4, 40, 300])
def test_calls_and_sets_in_one_queue_keep_their_order(gpu, tokens):
    layer = ExactLayer(gpu, k=512, widths=(256, 128), reserve=True)
    x, ids = layer.inputs(tokens)
    adapters = [
        ([layer.integers(rank, 512)] * 2, [layer.integers(n, rank) for n in layer.widths])
        for rank in (32, 3, 16)
    ]
    expected = []
    for a, b in adapters:
        layer.pool.load(1, a, b)
        expected.append(layer.call(x, ids))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer.call(x, ids)
    torch.cuda._sleep(1 << 27)  # so that the launches follow each other closely
    results = []
    for turn in range(90):
        layer.pool.set(1, *adapters[turn % 3])
        results.append(layer.call(x, ids) if turn % 2 else graph.replay() or replayed.clone())
    assert all(torch.equal(y, expected[turn % 3]) for turn, y in enumerate(results))
