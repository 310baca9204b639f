"""The time of one call, with its operands coming from main memory."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import torch

from linfuse._bench.workload import Rotation

_REPLAYS = 15
_IDLE_SECONDS = 0.25


@dataclass(frozen=True)
class Timing:
    median_us: float
    lowest_us: float
    highest_us: float

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        return cls(statistics.median(samples_us), min(samples_us), max(samples_us))


Timer = Callable[[Rotation, bool], Timing]


def least_calls(large: bool) -> int:
    return 20 if large else 40


class GraphTimer:
    """Replays a CUDA graph of back-to-back calls that visits every copy equally often."""

    def __init__(self, device: torch.device, calls: int | None = None) -> None:
        self._least_calls = calls
        self._stream = torch.cuda.Stream(device)
        # A memory pool lasts as long as some graph uses it. This one keeps it for all the others.
        self._pool_owner = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            self._marker = torch.zeros(1, device=device)
            self._pool_owner.capture_begin()
            self._marker += 1
            self._pool_owner.capture_end()

    def __call__(self, rotation: Rotation, large: bool) -> Timing:
        least = self._least_calls or least_calls(large)
        calls = rotation.copies * math.ceil(least / rotation.copies)
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            rotation.call(0)  # libraries set themselves up on first use of a stream
            self._stream.synchronize()
            # Not torch.cuda.graph, which empties the allocator's cache each time.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=self._pool_owner.pool())
            try:
                for index in range(calls):
                    rotation.call(index)
            finally:
                graph.capture_end()
            graph.replay()
            if large:  # a card slows down under sustained load
                self._stream.synchronize()
                time.sleep(_IDLE_SECONDS)
            events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
            events[0].record()
            for event in events[1:]:
                graph.replay()
                event.record()
            self._stream.synchronize()
        return Timing.of([1e3 * a.elapsed_time(b) / calls for a, b in itertools.pairwise(events)])


def time_spaced(timer: Timer, rotation: Rotation, spacer: Rotation, large: bool) -> Timing:
    """Puts the spacer before each call, and takes its time off again.

    Back to back, a linfuse kernel starts while the one before it ends. In a model, attention and
    other kernels come between them and prevent that.
    """

    def call(index: int) -> torch.Tensor:
        spacer.call(index)
        return rotation.call(index)

    alone = timer(spacer, False).median_us
    return Timing(*(us - alone for us in astuple(timer(Rotation(call, rotation.copies), large))))


class WallTimer:
    """Times single calls on the CPU: at least three, and more while the seconds last."""

    _SECONDS = 0.4
    _MOST_CALLS = 200

    def __call__(self, rotation: Rotation, large: bool) -> Timing:
        rotation.call(0)
        samples: list[float] = []
        while len(samples) < 3 or (
            sum(samples) < self._SECONDS and len(samples) < self._MOST_CALLS
        ):
            start = time.perf_counter()
            rotation.call(len(samples) + 1)
            samples.append(time.perf_counter() - start)
        return Timing.of([1e6 * seconds for seconds in samples])
