"""Which adapter each row of the running batch uses.

The choice travels in a context variable, because Transformers passes no arguments down to its
linear layers and an attribute of the model would be shared between threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch

BASE_NAME = "__base__"
NO_ADAPTER = -1

_T = TypeVar("_T")


@dataclass(frozen=True)
class Selection:
    """The adapters of one call of forward or generate."""

    registry: object
    row_slots: torch.Tensor
    # Other layers skip their pools, since no adapter of this batch changes them.
    adapted_layers: frozenset[torch.nn.Module]


class ForwardPass:
    """What the layers share during one forward pass over `rows` sequences of `length` tokens."""

    def __init__(self, selection: Selection | None, rows: int, length: int) -> None:
        self._selection = selection
        self._rows = rows
        self._length = length
        self._ids_by_shape: dict[torch.Size, torch.Tensor] = {}
        # For a fused layer: its input, and the slices of its output that nobody has taken yet.
        self.unclaimed: dict[torch.nn.Module, tuple[torch.Tensor, dict[int, torch.Tensor]]] = {}

    def adapter_ids(self, layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
        """One slot for each token of `x`, or None if `layer` has no adapter to apply."""
        selection = self._selection
        if selection is None or layer not in selection.adapted_layers:
            return None
        shape = x.shape[:-1]
        ids = self._ids_by_shape.get(shape)
        if ids is None:
            ids = self._ids_by_shape[shape] = self._spread(selection.row_slots, shape)
        return ids

    def _spread(self, row_slots: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        by_row = len(shape) > 1 and shape[0] == self._rows
        flattened = shape == (self._rows * self._length,)
        if not by_row and not flattened:
            raise RuntimeError(
                f"an adapted layer got tokens shaped {list(shape)} in a batch of {self._rows} rows "
                f"of {self._length}, so their adapters are unknown; this model is not supported"
            )
        # Beams and num_return_sequences repeat each row in place, as tokens do.
        return row_slots.repeat_interleave(shape.numel() // len(row_slots))


generating: ContextVar[Selection | None] = ContextVar("linfuse_generating", default=None)
running: ContextVar[ForwardPass | None] = ContextVar("linfuse_running", default=None)


@contextmanager
def holding(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
