"""Finding where the rows of a batch lie in each layer's input.

A call's shapes can't tell: two images, or an expert's tokens, may be as many as the rows. So the
model runs once on a batch whose rows can be recognised.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from linfuse._hf.families import family_of
from linfuse._hf.layers import Adaptable
from linfuse._hf.own_tensors import is_replaceable
from linfuse._hf.routing import ForwardPass, Routed, RowLayout, holding, running

# The first and last rows are equal.
_TOKENS = ((11, 23, 7, 31, 17), (29, 5, 37, 13, 19), (11, 23, 7, 31, 17))


class _Trial(ForwardPass):
    def __init__(self) -> None:
        super().__init__(None, len(_TOKENS), len(_TOKENS[0]))
        self.seen: defaultdict[object, set[RowLayout | None]] = defaultdict(set)

    def adapter_ids(self, layer: Routed, x: torch.Tensor) -> None:
        self.seen[layer].add(self._layout(x))

    def note_output(self, module: torch.nn.Module, _: object, output: object) -> None:
        if is_replaceable(module) and isinstance(output, torch.Tensor):
            self.seen[module].add(self._layout(output))
        else:
            self.seen[module].add(None)

    def layout_of(self, module: object) -> RowLayout | None:
        layouts = self.seen.get(module, set())
        return next(iter(layouts)) if len(layouts) == 1 else None

    def _layout(self, x: torch.Tensor) -> RowLayout | None:
        shape = x.shape[:-1]
        by_axis = (RowLayout(len(shape), axis) for axis in range(len(shape)))
        for layout in *by_axis, RowLayout(1, 0, is_pooled=True):
            if layout.fits(shape, self.rows, self.length):
                first, other, last = x.movedim(layout.axis, 0).reshape(self.rows, -1).float()
                # Equal rows may round differently, and then choose other experts here and there.
                if 2 * first.dist(last) <= first.dist(other):
                    return layout
        return None


def find_row_layouts(model: Any, layers: Sequence[Adaptable]) -> dict[str, RowLayout | None]:
    """Gives a layout to each layer that gets text by rows.

    Returns those of the modules in which adapters can have their own tensors, by original name.
    """
    modules = dict(model.named_modules())
    candidates: dict[str, Any] = {n: m for n, m in modules.items() if is_replaceable(m)}
    watched = set(candidates.values())
    candidates |= {source: layer for layer in layers for source in layer.sources}
    if family_of(model.config.model_type).plain_rows and model.can_generate():
        for layer in layers:
            layer.layout = RowLayout(dims=2, axis=0)
        return dict.fromkeys(candidates, RowLayout(dims=None, axis=0))

    parents = {name: modules[name.rpartition(".")[0]] for name in candidates}
    trial = _run_trial(model, {*parents.values(), *watched})
    for layer in layers:
        layer.layout = trial.layout_of(layer)

    def is_called(name: str) -> bool:
        # A parent that runs without it may read its tensors, as towers do their position tables.
        module = candidates[name]
        may_be_read = parents[name] in trial.seen or isinstance(module, torch.nn.Embedding)
        return module in trial.seen or not may_be_read

    return {name: trial.layout_of(candidates[name]) for name in candidates if is_called(name)}


def _run_trial(model: Any, watched: set[Any]) -> _Trial:
    trial = _Trial()
    # Some models need more than tokens. A layer that was not reached gets no layout.
    with (
        ExitStack() as hooks,
        suppress(Exception),
        holding(running, trial),
        torch.no_grad(),
        torch.autocast(model.device.type, enabled=False),
    ):
        for module in watched:
            hooks.enter_context(module.register_forward_hook(trial.note_output))
        model(**_trial_inputs(model))
    return trial


def _trial_inputs(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    tokens = torch.tensor(_TOKENS, device=model.device) % config.vocab_size
    parameters = inspect.signature(model.forward).parameters

    def states(width: int) -> torch.Tensor:
        values: torch.Tensor = tokens[..., None] * torch.arange(width, device=model.device)
        return values.sin().to(model.dtype)

    if model.config.is_encoder_decoder and model.can_generate():
        if model.main_input_name == "input_ids":
            return {"input_ids": tokens, "decoder_input_ids": tokens}
        # Each encoder of sound or images has inputs of its own, so the trial starts after it.
        encoded = BaseModelOutput(states(model.get_encoder().config.hidden_size))
        encoded.attention_mask = None
        return {"encoder_outputs": encoded, "decoder_input_ids": tokens}
    inputs = {"input_ids": tokens}
    if "encoder_hidden_states" in parameters and getattr(config, "add_cross_attention", True):
        width = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
        inputs["encoder_hidden_states"] = states(width)
    return inputs
