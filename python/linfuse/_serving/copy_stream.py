"""Writing adapters to a GPU beside the batches that are running on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# PyTorch hands out each priority's streams in turn, so this one is none of a caller's usual ones.
_HIGH_PRIORITY = -1


class CopyStream:
    """A running batch holds its slots, so only ended batches can still be reading one that is free.

    Writes wait for those alone. Waiting for the whole device would stall behind running batches,
    and break a graph that another thread is capturing. On the CPU there is nothing to wait for.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _new_stream(device)
        self._batch_ends: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self.end_batch()  # the store's own tables may still be being written

    def end_batch(self) -> None:
        """Call it before letting go of the batch's slots."""
        if self._stream is not None:
            # One event a stream, recorded again, so that a later end never gives way to an earlier.
            stream = torch.cuda.current_stream(self._device)
            self._batch_ends.setdefault(stream, torch.cuda.Event()).record(stream)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Afterwards, any stream may read what was written."""
        if self._stream is None:
            yield
            return
        # On the host, as emptying a slot also frees its memory.
        for event in list(self._batch_ends.values()):
            event.synchronize()
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


def _new_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, _HIGH_PRIORITY) if device.type == "cuda" else None
