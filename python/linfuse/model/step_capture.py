"""Capturing a decode step as a CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Protocol

import torch

Step = Callable[[], torch.Tensor]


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
        caller, own = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        own.wait_stream(caller)
        with torch.cuda.stream(own):
            result = step()  # libraries set themselves up on first use of a stream
            result.record_stream(caller)
            own.synchronize()
            try:
                return result, _capture(step)
            except RuntimeError as error:
                message = (
                    f"generate: the decode step can't be captured, so it runs eagerly: {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return result, None

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def _capture(step: Step) -> Step:
    # Not torch.cuda.graph, which waits for the whole device and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # another thread may load an adapter
    try:
        result = step()
    finally:
        graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay
