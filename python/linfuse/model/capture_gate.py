"""Keeps other threads' `generate` calls still while one captures a graph.

PyTorch captures one graph at a time, and in some versions sampling in any thread raises meanwhile.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class CaptureGate:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._changed = threading.Condition()
        self._moving: set[int] = set()  # the threads in `generating` that have not paused
        self._closed = False

    @contextmanager
    def generating(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            nested = thread in self._moving
            self._wait_until_open()
        try:
            yield
        finally:
            if not nested:
                with self._changed:
                    self._moving.discard(thread)
                    self._changed.notify_all()

    def pause(self) -> None:
        """Lets a capture go first. For a thread in `generating`, between its steps."""
        with self._changed:
            self._wait_until_open()

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Whether the others paused in time: one may be waiting, in a streamer, for this thread."""
        only_this = {threading.get_ident()}
        with self._changed:
            self._wait_until_open()
            self._closed = True
        try:
            with self._changed:
                paused = self._changed.wait_for(
                    lambda: self._moving == only_this, self._patience_seconds
                )
            yield paused
        finally:
            with self._changed:
                self._closed = False
                self._changed.notify_all()

    def _wait_until_open(self) -> None:
        thread = threading.get_ident()
        while self._closed:
            if thread in self._moving:
                self._moving.remove(thread)
                self._changed.notify_all()
            self._changed.wait()
        self._moving.add(thread)
