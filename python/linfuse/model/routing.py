"""Which adapter each row of the running batch uses.

The choice travels in a context variable, because Transformers passes no arguments down to its
linear layers and an attribute of the model would be shared between threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch

from linfuse.model.adapter_folder import SavedModule

BASE_NAME = "__base__"
NO_ADAPTER = -1

_T = TypeVar("_T")


@dataclass(frozen=True)
class Selection:
    """The adapters of one call of forward or generate."""

    registry: object
    row_slots: torch.Tensor
    # The layers and saved matrices that this batch's adapters use; the others are skipped. A
    # captured step stays right for any row_slots whose adapters need no more than these.
    adapted_layers: frozenset[object]
    # For each slot of the batch, its classifier or None.
    classifiers: Mapping[int, SavedModule | None]

    @property
    def classifies(self) -> bool:
        return any(classifier is not None for classifier in self.classifiers.values())


class ForwardPass:
    """What the layers share during one forward pass over `rows` sequences of `length` tokens."""

    def __init__(self, selection: Selection | None, rows: int, length: int) -> None:
        self._selection = selection
        self._rows = rows
        self._length = length
        self._ids_by_shape: dict[torch.Size, torch.Tensor] = {}
        # For a fused layer: its input, and the slices of its output that nobody has taken yet.
        self.unclaimed: dict[torch.nn.Module, tuple[torch.Tensor, dict[int, torch.Tensor]]] = {}
        # In a batch with classifiers: the token of each row that goes to the head, and its state.
        self.last_positions: torch.Tensor | None = None
        self.last_states: torch.Tensor | None = None
        self.backbone_states: torch.Tensor | None = None

    def adapter_ids(self, layer: object, x: torch.Tensor) -> torch.Tensor | None:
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


def running_ids(layer: object, x: torch.Tensor) -> torch.Tensor | None:
    """`ForwardPass.adapter_ids` of this thread's forward pass, if it is in one."""
    forward_pass = running.get()
    return None if forward_pass is None else forward_pass.adapter_ids(layer, x)


@contextmanager
def holding(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
