"""What a server does to a library: many threads, many calls, too little memory."""

import contextlib
import ctypes
import gc
import itertools
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from exact_layer import ExactLayer, assert_equal

import linfuse


@contextlib.contextmanager
def own_stream(device):
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        yield


def test_threads_and_streams_give_the_same_bits_while_adapters_load(device):
    layer = ExactLayer(device, k=512, widths=(192, 64))
    calls = []
    for tokens in 1, 7, 24, 150:
        x, ids = layer.inputs(tokens)
        x = torch.randn_like(x)  # so that the order of a sum shows
        calls.append((x, ids, layer.call(x, ids, activation="silu").cpu()))
    finished = threading.Event()

    def serve(x, ids, alone):
        with own_stream(device):
            results = [layer.call(x, ids, activation="silu") for _ in range(100)]
            return all(torch.equal(result.cpu(), alone) for result in results)

    def load():
        with own_stream(device):
            rounds = 0
            while not finished.is_set():
                rounds += 1
                layer.load(2, 1 + rounds % 32)
                x, ids = layer.inputs(3)
                ids.fill_(2)
                assert_equal(layer.call(x, ids), layer.expected(x, ids))
                layer.pool.unload(2)
            return rounds

    with ThreadPoolExecutor(1 + len(calls)) as threads:
        loader = threads.submit(load)
        try:
            same = list(threads.map(serve, *zip(*calls, strict=True)))
        finally:
            finished.set()
    assert same == [True] * len(calls)
    assert loader.result() > 0


@pytest.mark.parametrize("tokens", [4, 64])
def test_a_call_gets_the_old_or_the_new_adapter_of_a_slot_that_is_replaced(device, tokens):
    pool = linfuse.AdapterPool(512, 512, max_rank=1024, dtype=torch.bfloat16, device=device)
    x = torch.ones(tokens, 512, dtype=torch.bfloat16, device=device)
    ids = torch.zeros(tokens, dtype=torch.int32, device=device)
    # Every output is 1024 under the first, and -24 under the second.
    adapters = [
        pool._prepare(x.new_full((rank, 512), a), x.new_full((512, rank), b), 1.0, None, None)
        for rank, a, b in [(1024, 2**-9, 1), (8, -(2**-9), 3)]
    ]
    pool._load_prepared(0, adapters[0])
    finished = threading.Event()

    def replace():  # on the same stream as the calls
        for adapter in itertools.takewhile(
            lambda _: not finished.is_set(), itertools.cycle(adapters)
        ):
            pool._load_prepared(0, adapter)

    seen = []
    with ThreadPoolExecutor(1) as thread:
        loader = thread.submit(replace)
        try:
            while len(seen) < 300 or (len(set(seen)) < 2 and not loader.done()):
                y = linfuse.add_lora(torch.zeros_like(x), x, pool, ids)
                seen.append(tuple(y.unique().tolist()))
        finally:
            finished.set()
    loader.result()
    assert set(seen) == {(1024,), (-24,)}


def heap_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    gc.collect()
    fields = mallinfo().fields
    return fields[4] + fields[7]  # in mapped blocks, and in use within the arenas


def test_a_hundred_thousand_calls_leak_nothing(device):
    layer = ExactLayer(device)
    x, ids = layer.inputs(2)
    y, a, b = layer.integers(2, layer.n), layer.integers(4, layer.k), layer.integers(32, 4)

    def run(rounds):
        for index in range(rounds):
            layer.call(x, ids)
            layer.call(x, ids, out=y)
            linfuse.add_lora(y, x, layer.pool, ids)
            linfuse.matmul(x, layer.matrix.T)
            if index % 10 == 0:
                layer.pool.load(2, [a, None], [b, None])
                linfuse.pack(a, "int8")
                with pytest.raises(ValueError, match="x has shape"):
                    layer.call(y, ids)
        gc.collect()  # earlier tests' tensors may still be waiting
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return on_gpu, heap_bytes(), sys.getallocatedblocks()

    before = run(1000)
    on_gpu, heap, objects = (
        now - earlier for now, earlier in zip(run(25_000), before, strict=True)
    )
    # The smallest leak in the rarest of these calls would be 80,000 bytes or 2,500 objects.
    assert on_gpu == 0
    assert heap < 40_000
    assert objects < 1000


@contextlib.contextmanager
def spare_memory(device, spare):
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_running_out_of_memory_raises_and_changes_nothing(device):
    k = 1 << 18
    one = torch.ones(1, 1, device=device)
    x, ids = one.repeat(1, k), torch.zeros(1, dtype=torch.int32, device=device)
    weight = linfuse.pack(x, "dense")
    pool = linfuse.AdapterPool(k, [1], max_rank=1024, device=device)
    pool.load(0, x, one)
    size = pool.nbytes
    column = one.repeat(1 << 15, 1)

    def serve():
        return linfuse.linear(x, weight, adapters=pool, adapter_ids=ids).item()

    assert serve() == 2 * k
    with spare_memory(device, 128 << 20):
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            pool.load(0, x.expand(1024, k), one.expand(1, 1024))
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            linfuse.pack(x.expand(1 << 14, k), "int8")  # more than any hole in the heap
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            linfuse.linear(column, column)
    assert pool.nbytes == size
    assert serve() == 2 * k


def test_running_out_of_memory_for_scratch_raises(gpu):
    # This kernel, which every card has, copies rows of an odd length into scratch.
    x = torch.ones(1 << 14, 8193, dtype=torch.bfloat16, device=gpu)
    weight = linfuse.pack(x[:8], "int8")
    assert linfuse.explain(x, weight, kernel="cuda_mma").scratch_bytes > 64 << 20
    with spare_memory(gpu, 32 << 20), pytest.raises(torch.OutOfMemoryError, match="memory"):
        linfuse.linear(x, weight, kernel="cuda_mma")
    before = torch.cuda.memory_allocated()
    assert linfuse.linear(x, weight, kernel="cuda_mma").eq(8192).all()
    assert torch.cuda.memory_allocated() == before
