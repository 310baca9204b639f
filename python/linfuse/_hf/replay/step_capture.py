"""Capturing a decode step as a CUDA graph.

The driver captures it. torch.cuda.CUDAGraph would take over the default generator, so that other
threads could draw no random numbers during a capture, and nobody could after one that failed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from linfuse._torch_private import begin_allocating_to_pool, end_allocating_to_pool, release_pool

Step = Callable[[], torch.Tensor]
# Gives what runs a step again on the same memory. It raises if the step can't be captured.
Recorder = Callable[[Step], AbstractContextManager[Step]]

# A larger pool is freed. A smaller one serves the next graph, as freeing waits for the whole GPU.
_MOST_KEPT_BYTES = 256 << 20


def recorder_for(device: torch.device) -> Recorder | None:
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    # With its cache turned off, the allocator counts nothing, and has no pools.
    return functools.partial(_graph_of, device) if torch.cuda.memory_allocated(device) else None


class _Lane:
    """A stream that nobody else has, and a pool for what a step allocates on it.

    It serves one graph at a time, as cuBLAS has one workspace for each stream. The pool is no
    torch.cuda.MemPool, whose destructor aborts the process if another thread is capturing.
    """

    def __init__(self, device: torch.device, context: Any) -> None:
        self._index = device.index
        _call("cuCtxPushCurrent", context)
        try:
            handle = _call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        finally:
            _call("cuCtxPopCurrent")
        self.stream = torch.cuda.ExternalStream(int(handle), device)
        self._open_pool()

    @contextmanager
    def allocating(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream):
            begin_allocating_to_pool(self._index, self._pool)
            try:
                yield
            finally:
                end_allocating_to_pool(self._index, self._pool)
                release_pool(self._index, self._pool)

    def trim(self) -> None:
        segments = torch.cuda.memory_snapshot(self._pool)
        if sum(segment["total_size"] for segment in segments) > _MOST_KEPT_BYTES:
            full = self._pool
            self._open_pool()
            release_pool(self._index, full)
            torch.cuda.empty_cache()

    def _open_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # This user is released only by `trim`, so the pool outlives each graph.
        begin_allocating_to_pool(self._index, self._pool)
        end_allocating_to_pool(self._index, self._pool)


# By context, as a graph's kernels run in that of the stream that captured them.
_spare_lanes: dict[int, list[_Lane]] = {}


@contextmanager
def _graph_of(device: torch.device, step: Step) -> Iterator[Step]:
    caller = torch.cuda.current_stream(device)
    with ExitStack() as undo:
        with torch.cuda.device(device):
            context = _call("cuStreamGetCtx", caller.cuda_stream)
            spare = _spare_lanes.setdefault(_call("cuCtxGetId", context), [])
            try:
                lane = spare.pop()
            except IndexError:
                lane = _Lane(device, context)
            undo.callback(spare.append, lane)
            undo.callback(lane.trim)
            results: list[torch.Tensor] = []
            undo.callback(results.clear)
            graph = _capture_with_room(lane, lambda: results.append(step()))
        undo.callback(_call, "cuGraphExecDestroy", graph)
        undo.callback(caller.synchronize)  # the lane's next graph may run on another stream

        def replay() -> torch.Tensor:
            with torch.cuda.device(device):
                _call("cuGraphLaunch", graph, caller.cuda_stream)
            return results[0]

        yield replay


def _capture_with_room(lane: _Lane, work: Callable[[], None]) -> Any:
    try:
        return _capture(lane, work)
    except torch.OutOfMemoryError:
        pass
    # A pool can't use cached blocks, and the allocator frees none while it fills one.
    torch.cuda.empty_cache()
    return _capture(lane, work)


def _capture(lane: _Lane, work: Callable[[], None]) -> Any:
    driver, stream = _driver(), lane.stream.cuda_stream
    # Relaxed, as the allocator queries events and libraries set themselves up in the meantime.
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with ExitStack() as undo:
        with lane.allocating():
            try:
                _call("cuStreamBeginCapture", stream, mode)
                work()
            finally:
                # Its error would only hide the one that broke the capture.
                status, graph = driver.cuStreamEndCapture(stream)
                if not status:
                    undo.callback(_call, "cuGraphDestroy", graph)
        _check("cuStreamEndCapture", status)
        return _call("cuGraphInstantiate", graph, 0)


@functools.cache
def _driver() -> Any:
    return import_module("cuda.bindings.driver")  # only PyTorch's CUDA builds bring it


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status:
        raise RuntimeError(f"{name} gave {status.name}")
