"""Which adapter each token of the running batch uses.

The choice travels in a context variable, because Transformers passes no arguments down to its
linear layers and an attribute of the model would be shared between threads.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from linfuse._files.messages import abridged
from linfuse._peft.folder import SavedModule

BASE_NAME = "__base__"
NO_ADAPTER = -1

_T = TypeVar("_T")


Tensors = Mapping[str, torch.Tensor]


class RowLayout(NamedTuple):
    """A layer's tokens have `dims` axes, and the rows lie along `axis`. One axis holds them all."""

    # None is any number from 2.
    dims: int | None
    axis: int
    # Each row has one token, as after an encoder's pooling.
    is_pooled: bool = False

    def fits(self, shape: torch.Size, rows: int, length: int) -> bool:
        if len(shape) != (self.dims or max(2, len(shape))):
            return False
        return shape[self.axis] == (
            rows * length if self.dims == 1 and not self.is_pooled else rows
        )


class Vocabulary(NamedTuple):
    """How many tokens a model's embedding and its head have, if it has those."""

    tokens: int | None
    logits: int | None


class Routed(Protocol):
    """A layer or a saved matrix."""

    @property
    def sources(self) -> list[str]: ...

    @property
    def layout(self) -> RowLayout | None:
        """None if its tokens are not known to come by rows, as those of images and experts."""


@dataclass(frozen=True, eq=False)
class Place:
    """A module for which adapters may have tensors of their own."""

    sources: list[str]
    layout: RowLayout | None


@dataclass(eq=False)
class Visits:
    """The layers that ran during one call."""

    routed: set[Routed] = field(default_factory=set)
    # By threads that are in no call of a model.
    unrouted: set[Routed] = field(default_factory=set)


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
    # For each slot of the batch, its part of adapted_layers.
    layers_by_slot: Mapping[int, frozenset[Routed]]
    # For each slot of the batch, its adapter's own tensors.
    tensors_by_slot: Mapping[int, Mapping[Place, Tensors]]
    # For each slot of the batch, unless all have the base's.
    vocabularies: Mapping[int, Vocabulary]
    # How many rows generate makes of each, for beams and num_return_sequences.
    repeats: int = 1
    visits: Visits = field(default_factory=Visits)

    @property
    def classifies(self) -> bool:
        return any(classifier is not None for classifier in self.classifiers.values())

    @property
    def is_uniform(self) -> bool:
        return len(self.layers_by_slot) == 1

    @property
    def logit_width(self) -> int | None:
        """None if every row has the base's vocabulary."""
        return max((each.logits or 0 for each in self.vocabularies.values()), default=0) or None

    def close_vocabularies(self, logits: torch.Tensor, slots: torch.Tensor) -> None:
        """Writes -inf beyond each row's own tokens. `slots` broadcasts to `logits`."""
        for slot, own in self.vocabularies.items():
            if own.logits is not None and own.logits < logits.shape[-1]:
                logits[..., own.logits :].masked_fill_(slots == slot, -torch.inf)

    def own_tensors(self, place: Place) -> dict[int, Tensors]:
        by_slot = ((slot, self.tensors_by_slot[slot]) for slot in self.layers_by_slot)
        return {slot: own[place] for slot, own in by_slot if place in own}

    def has_untraced_layers(self, path: str) -> bool:
        """Whether it changes a layer without a layout, among those whose names start so."""
        layers = (layer for each in self.layers_by_slot.values() for layer in each)
        return any(each.layout is None and each.sources[0].startswith(path) for each in layers)

    def for_rows(self, rows: int) -> Selection:
        """For a step of `generate`, or for its encoder."""
        prompts = len(self.row_slots)
        if rows in (prompts, prompts * self.repeats):
            return self
        if self.is_uniform:
            return self.only(*self.layers_by_slot)
        raise RuntimeError(
            f"generate ran {rows} rows for {prompts} adapter_names, so their adapters are unknown; "
            "this decoding method needs one call for each adapter"
        )

    def only(self, slot: int) -> Selection:
        """One of its adapters, for any number of rows."""
        row_slots = self.row_slots.new_full((1,), slot)
        return replace(self, row_slots=row_slots, layers_by_slot={slot: self.layers_by_slot[slot]})


class ForwardPass:
    """What the layers share during one forward pass over `rows` sequences of `length` tokens.

    Without `by_rows`, it is code that may hand a layer anything, such as a logits processor.
    """

    def __init__(
        self,
        selection: Selection | None,
        rows: int,
        length: int,
        input_ids: torch.Tensor | None = None,
        *,
        by_rows: bool = True,
    ) -> None:
        self.selection = selection
        self.rows = rows
        self.length = length
        self.input_ids = input_ids
        self._by_rows = by_rows
        self._ids: dict[tuple[torch.Size, RowLayout | None], torch.Tensor] = {}
        # For a fused layer: its input, and the slices of its output that nobody has taken yet.
        self.unclaimed: dict[torch.nn.Module, tuple[torch.Tensor, dict[int, torch.Tensor]]] = {}
        # What fused blocks derive from the mask, the angles and the config, while those are fixed.
        self.shared: dict[int, tuple[object, Any]] | None = {} if by_rows else None
        # What an embedding was asked for, while it looks up the tokens that the base has.
        self.tokens: dict[Place, torch.Tensor] = {}
        # In a batch with classifiers: the token of each row that goes to the head, and its state.
        self.last_positions: torch.Tensor | None = None
        self.last_states: torch.Tensor | None = None
        self.backbone_states: torch.Tensor | None = None

    def adapter_ids(self, layer: Routed, x: torch.Tensor) -> torch.Tensor | None:
        """One slot for each token of `x`, or None if `layer` has no adapter to apply."""
        selection = self.selection
        if selection is None or layer not in selection.adapted_layers:
            return None
        selection.visits.routed.add(layer)
        key = x.shape[:-1], layer.layout
        ids = self._ids.get(key)
        if ids is None:
            ids = self._ids[key] = self._spread(selection, layer, key[0])
        return ids

    def _spread(self, selection: Selection, layer: Routed, shape: torch.Size) -> torch.Tensor:
        slots, layout = selection.row_slots, layer.layout
        if self._by_rows and layout is not None:
            # Beams and num_return_sequences repeat each row in place, as tokens do.
            if self.length == 1 and shape.numel() == self.rows:
                return slots.repeat_interleave(self.rows // len(slots))
            if layout.fits(shape, self.rows, self.length):
                ids = slots.repeat_interleave(shape[layout.axis :].numel() // len(slots))
                return ids.repeat(shape[: layout.axis].numel()) if layout.axis else ids
        if selection.is_uniform:
            return slots[:1].repeat(shape.numel())
        raise RuntimeError(
            f"{abridged(layer.sources)} got tokens shaped {list(shape)} that can't be traced to "
            f"the batch's {self.rows} rows, so their adapters are unknown; make one call for each "
            "adapter"
        )


class Generation(NamedTuple):
    """A running `generate`, whose steps keep its adapters whatever `set_adapter` does meanwhile."""

    registry: object
    selection: Selection | None


generating: ContextVar[Generation | None] = ContextVar("linfuse_generating", default=None)
running: ContextVar[ForwardPass | None] = ContextVar("linfuse_running", default=None)
# The running pass's registry. A hook or a logits processor may call another model.
calling: ContextVar[object] = ContextVar("linfuse_calling", default=None)
# The layers that an active adapter changes, with their registry. Outside a call of their own model,
# they would serve the base instead.
awaiting_a_call: weakref.WeakKeyDictionary[Routed, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_open_calls: set[Visits] = set()


def running_ids(layer: Routed, x: torch.Tensor) -> torch.Tensor | None:
    """`ForwardPass.adapter_ids` of this thread's forward pass, if it is in one."""
    forward_pass = running.get()
    owner = awaiting_a_call.get(layer)
    if forward_pass is not None and (owner is None or calling.get() in (None, owner())):
        return forward_pass.adapter_ids(layer, x)
    if owner is not None:
        raise RuntimeError(
            f"{abridged(layer.sources)} ran outside a call of the model, where the adapter of "
            "set_adapter can't reach it; call the model or its backbone, or disable_adapters first"
        )
    for visits in tuple(_open_calls):
        visits.unrouted.add(layer)
    return None


@contextmanager
def refusing_lost_context(selection: Selection) -> Iterator[None]:
    """A new thread starts with no context, so a layer that a call hands to one serves the base.

    Other threads may use that layer for work of their own, but then the call has run it too.
    """
    visits = selection.visits
    _open_calls.add(visits)
    try:
        yield
    finally:
        _open_calls.remove(visits)
    lost = (visits.unrouted - visits.routed) & selection.adapted_layers
    if lost:
        raise RuntimeError(
            f"{abridged([name for layer in lost for name in layer.sources])} ran in another "
            "thread, without this call's adapters; give that thread contextvars.copy_context().run"
        )


@contextmanager
def holding(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
