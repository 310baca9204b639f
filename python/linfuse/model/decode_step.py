"""One token for each row, computed from memory that stays in place, so that it can be replayed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import Cache

from linfuse.model.capture_gate import CaptureGate
from linfuse.model.routing import ForwardPass, Selection, holding, running
from linfuse.model.static_cache import CacheShape
from linfuse.model.step_capture import Recorder, Step

GATE = CaptureGate(patience_seconds=1.0)
# A try that finds another thread busy costs all that patience, so each gap is twice the last.
_FIRST_RETRY_STEPS = 16


class DecodeStep:
    """It serves one `generate` at a time, and applies adapters in `layers` only."""

    def __init__(self, shape: CacheShape, layers: frozenset[object], recorder: Recorder) -> None:
        self.nbytes = shape.nbytes
        self.cache = shape.allocate()
        self._layers = layers
        self._recorder = recorder
        self._row_slots = torch.empty(shape.rows, dtype=torch.int32, device=shape.device)
        self._selection: Selection | None = None
        self._inputs: dict[str, Any] = {}
        self._replay: Step | None = None
        self._steps = 0  # that this call has run eagerly
        self._record_at: float = 0

    def begin(self, selection: Selection | None) -> None:
        # Masking would not do: a NaN that the last call left, times zero, is a NaN.
        self.cache.reset()
        self._steps = self._record_at = 0
        self._selection = None
        if selection is not None:
            # Beams and num_return_sequences repeat each row in place.
            self._row_slots.view(len(selection.row_slots), -1).copy_(selection.row_slots[:, None])
            self._selection = replace(
                selection, row_slots=self._row_slots, adapted_layers=self._layers, classifiers={}
            )

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        """Whether these arguments of forward are a decode step on this cache."""
        tokens = inputs.get("input_ids")
        return (
            any(value is self.cache for value in inputs.values())
            and isinstance(tokens, torch.Tensor)
            and tokens.shape[1] == 1
            and _is_plain(inputs)
        )

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> torch.Tensor:
        """Returns the logits."""
        if _outline(inputs) == _outline(self._inputs):
            _copy(inputs, self._inputs)
        else:
            self._inputs, self._replay = _cloned(inputs), None
        if self._replay is not None:
            return self._replay().clone()  # the next replay overwrites it

        def step() -> torch.Tensor:
            with holding(running, ForwardPass(self._selection, len(self._row_slots), 1)):
                logits: torch.Tensor = forward(**self._inputs).logits
                return logits

        if self._steps >= self._record_at:
            with GATE.alone() as alone:
                if alone:
                    self._record_at = math.inf  # one capture for each call
                    logits, self._replay = self._recorder.record(step)
                    return logits
            self._record_at = 2 * self._steps + _FIRST_RETRY_STEPS
        self._steps += 1
        return step()


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):  # a mask for each kind of layer
        return all(map(_is_plain, value.values()))
    return value is None or isinstance(value, torch.Tensor | Cache | int)


def _outline(value: object) -> object:
    """What a graph freezes of it."""
    if isinstance(value, Mapping):
        return {name: _outline(each) for name, each in value.items()}
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _cloned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _cloned(each) for name, each in value.items()}
    return value.contiguous().clone() if isinstance(value, torch.Tensor) else value


def _copy(source: Any, destination: Any) -> None:
    if isinstance(source, Mapping):
        for name, each in source.items():
            _copy(each, destination[name])
    elif isinstance(source, torch.Tensor):
        destination.copy_(source)
