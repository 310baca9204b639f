"""The decode steps of one `generate`: the first is watched, and the rest replay a graph of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache

from linfuse._hf.replay.model_snapshot import ModelSnapshot
from linfuse._hf.replay.static_cache import FixedCache, can_fix
from linfuse._hf.replay.step_capture import Recorder, Step
from linfuse._hf.replay.stock_code import COLLECTOR, Namespaces, are_stock, looks_stock, watching
from linfuse._hf.routing import ForwardPass, Selection, holding, running

# With fewer replays ahead, a capture costs more than they save.
FEWEST_REPLAYS = 6
# A step reads its whole cache, so that grows in stages, each with a graph of its own.
MOST_REPLAYS = 512

_MASK = "attention_mask"
Inputs = Mapping[str, Any]


class DecodeSteps:
    """Whatever is not as it was in the watched step makes the rest of the call eager."""

    def __init__(self, model: Any, recorder: Recorder, steps_after: Callable[[int], int]) -> None:
        """`steps_after` guesses how many decode steps follow a prompt of some length."""
        self.model = model
        self._recorder = recorder
        self._steps_after = steps_after
        self._steps_left = 0
        self._closed = False
        self._watched: _WatchedStep | None = None
        self._graph: _Graph | None = None

    def run(self, forward: Callable[..., Any], inputs: Inputs) -> Any:
        """In place of `forward(**inputs)`."""
        name = next((name for name, value in inputs.items() if isinstance(value, Cache)), None)
        if self._closed or name is None or not _is_decode_step(inputs, inputs[name]):
            return forward(**inputs)
        if self._watched is None:
            return self._watch(forward, inputs, name)
        if inputs[name] is not self._watched.cache:
            return forward(**inputs)
        if (logits := self._replay(forward, inputs, self._watched)) is None:
            self.close()
            return forward(**inputs)
        self._steps_left -= 1
        return self._watched.output_type(logits=logits, **{name: inputs[name]})

    def close(self) -> None:
        self._closed = True
        try:
            self._drop_graph()
        finally:
            self._watched = None

    def _watch(self, forward: Callable[..., Any], inputs: Inputs, name: str) -> Any:
        self._steps_left = self._steps_after(inputs[name].get_seq_length()) - 1
        self._closed = True
        if self._steps_left < FEWEST_REPLAYS or not looks_stock(self.model):
            return forward(**inputs)
        namespaces: Namespaces = {}
        with watching(namespaces):
            output = forward(**inputs)
        if are_stock(namespaces) and isinstance(output, Mapping) and {*output} == {"logits", name}:
            snapshot = ModelSnapshot(self.model, inputs[name], namespaces.values())
            self._watched, self._closed = _WatchedStep(inputs, name, output, snapshot), False
        return output

    def _replay(
        self, forward: Callable[..., Any], inputs: Inputs, watched: _WatchedStep
    ) -> torch.Tensor | None:
        if not watched.is_like(inputs):
            return None
        if self._graph is None or self._graph.fixed.is_full:
            self._drop_graph()
            pays = self._steps_left >= FEWEST_REPLAYS
            if not (pays and watched.snapshot.holds() and can_fix(watched.cache)):
                return None
            self._graph = self._capture(forward, inputs, watched)
        return None if self._graph is None else self._graph.run(inputs)

    def _capture(
        self, forward: Callable[..., Any], inputs: Inputs, watched: _WatchedStep
    ) -> _Graph | None:
        try:
            graph = _Graph(inputs, watched, min(self._steps_left, MOST_REPLAYS))
            return graph if graph.record(self._recorder, forward) else None
        except torch.OutOfMemoryError:
            return None  # eager steps may still fit
        except Exception as error:  # if the step itself is at fault, the eager one raises too
            message = f"generate: the decode step can't be captured, so it runs eagerly: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None

    def _drop_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.close()


class _WatchedStep:
    def __init__(self, inputs: Inputs, name: str, output: object, snapshot: ModelSnapshot) -> None:
        self.cache_name = name
        self.cache = inputs[name]
        self.output_type: Any = type(output)
        self.snapshot = snapshot
        self.selection = _running_selection()
        self._outline = _outline(inputs)

    def is_like(self, inputs: Inputs) -> bool:
        return _outline(inputs) == self._outline and _running_selection() is self.selection


class _Graph:
    """One token for each row, computed from memory that stays in place."""

    def __init__(self, inputs: Inputs, watched: _WatchedStep, room: int) -> None:
        self.fixed = FixedCache(watched.cache, room)
        self._watched = watched
        self._tensors = {
            name: value.clone(memory_format=torch.contiguous_format)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor) and name != _MASK
        }
        fixed = {_MASK: self.fixed.mask, watched.cache_name: self.fixed.cache}
        self._inputs = {**inputs, **self._tensors, **fixed}
        self._recording = ExitStack()
        self._replay: Step

    def record(self, recorder: Recorder, forward: Callable[..., Any]) -> bool:
        namespaces: Namespaces = {}
        selection, inputs = self._watched.selection, self._inputs

        def step() -> torch.Tensor:
            # Not the running pass, which would keep ids that a capture never computes.
            forward_pass = ForwardPass(selection, len(inputs["input_ids"]), 1)
            with holding(running, forward_pass), watching(namespaces):
                logits: torch.Tensor = forward(**inputs).logits
                return logits

        with COLLECTOR.paused():  # a capture begins before its step, and ends after it
            self._replay = self._recording.enter_context(recorder(step))
        if not are_stock(namespaces):  # a masked step takes branches that the watched one may not
            self.close()
        return are_stock(namespaces)

    def run(self, inputs: Inputs) -> torch.Tensor | None:
        if not self.fixed.prepare(self._watched.cache, inputs.get(_MASK)):
            return None
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])
        logits = self._replay().clone()  # the next replay overwrites it
        # Only now, while the GPU works. Until `advance`, the replay has changed nothing in use.
        if not self._watched.snapshot.holds():
            return None
        self.fixed.advance()
        return logits

    def close(self) -> None:
        self._recording.close()


def _is_decode_step(inputs: Inputs, cache: Cache) -> bool:
    tokens, mask = inputs.get("input_ids"), inputs.get(_MASK)
    return (
        isinstance(tokens, torch.Tensor)
        and tokens.shape[1:] == (1,)
        and inputs.get("position_ids") is not None
        and type(cache) is DynamicCache
        and (length := cache.get_seq_length()) > 0
        and (mask is None or getattr(mask, "shape", None) == (len(tokens), length + 1))
        and all(
            value is cache or value is None or isinstance(value, torch.Tensor | int)
            for value in inputs.values()
        )
    )


def _running_selection() -> Selection | None:
    forward_pass = running.get()
    return None if forward_pass is None else forward_pass.selection


def _outline(inputs: Inputs) -> dict[str, object]:
    """What a graph freezes of them."""
    return {
        name: (value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
        if name != _MASK
    }
