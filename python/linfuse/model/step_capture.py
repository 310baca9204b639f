"""Capturing a decode step as a CUDA graph."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch

Step = Callable[[], torch.Tensor]

# PyTorch hands out each priority's 32 streams in turn, and a capture would take in the work of
# whoever shares its stream. Callers use 0 and -1, and CopyStream -1.
_CAPTURE_PRIORITY = -2
# A graph keeps its stream while it lives: cuBLAS has one workspace for each stream, which graphs
# that replay at once must not share. The next capture reuses that and the stream's cached blocks.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = {}


class Recorder(Protocol):
    @property
    def memory(self) -> int:
        """The device's, in bytes."""

    def record(self, step: Step) -> tuple[torch.Tensor, Step | None]:
        """Runs `step` once. Returns its result, and what repeats it on the same memory, if any."""

    def wait(self) -> None:
        """For what this thread has given the device."""


def recorder_for(device: torch.device) -> Recorder | None:
    return _CudaGraphs(device) if device.type == "cuda" else None


class _CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def memory(self) -> int:
        return int(torch.cuda.get_device_properties(self._device).total_memory)

    def record(self, step: Step) -> tuple[torch.Tensor, Step | None]:
        spare = _spare_streams.setdefault(self._device, [])
        own = spare.pop() if spare else torch.cuda.Stream(self._device, _CAPTURE_PRIORITY)
        caller, replay = torch.cuda.current_stream(self._device), None
        own.wait_stream(caller)
        try:
            with torch.cuda.stream(own):
                try:
                    result = step()  # libraries set themselves up on first use of a stream
                finally:
                    own.synchronize()
                result.record_stream(caller)
                replay = _capture_or_warn(step)
                return result, replay
        finally:
            if replay is None:
                spare.append(own)
            else:
                weakref.finalize(replay, spare.append, own)

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def _capture_or_warn(step: Step) -> Step | None:
    try:
        with suppress(torch.OutOfMemoryError):
            return _capture(step)
        # A graph's pool can't use cached blocks, and the allocator frees none during a capture.
        torch.cuda.empty_cache()
        return _capture(step)
    except RuntimeError as error:
        message = f"generate: the decode step can't be captured, so it runs eagerly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def _capture(step: Step) -> Step:
    # Not torch.cuda.graph, which waits for the whole device and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # another thread may load an adapter
    try:
        result = step()
    except BaseException:
        with suppress(RuntimeError):  # it would only say that the capture was invalidated
            graph.capture_end()
        raise
    graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay
