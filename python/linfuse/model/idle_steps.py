"""The decode steps that a model keeps between calls of `generate`."""

from __future__ import annotations

import threading

from linfuse.model.decode_step import DecodeStep

_MOST_STEPS = 8


class IdleSteps:
    """A call takes its step out while it runs, so threads never share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: list[tuple[object, DecodeStep]] = []  # the least recently used first

    def take(self, key: object) -> DecodeStep | None:
        with self._lock:
            for index in reversed(range(len(self._steps))):
                if self._steps[index][0] == key:
                    return self._steps.pop(index)[1]
        return None

    def keep(self, key: object, step: DecodeStep) -> None:
        with self._lock:
            self._steps.append((key, step))
            del self._steps[:-_MOST_STEPS]

    def shrink_to(self, nbytes: int) -> None:
        with self._lock:
            while sum(step.nbytes for _, step in self._steps) > nbytes:
                del self._steps[0]
