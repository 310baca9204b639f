"""Finding where the rows of a batch lie in each layer's input.

A call's shapes can't tell: two images, or an expert's tokens, may be as many as the rows. So the
model runs once on a batch whose rows can be recognised.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from linfuse._hf.families import family_of
from linfuse._hf.layers import Adaptable
from linfuse._hf.routing import ForwardPass, Routed, RowLayout, holding, running

# The first and last rows are equal.
_TOKENS = ((11, 23, 7, 31, 17), (29, 5, 37, 13, 19), (11, 23, 7, 31, 17))


class _Trial(ForwardPass):
    def __init__(self) -> None:
        super().__init__(None, len(_TOKENS), len(_TOKENS[0]))
        self.seen: defaultdict[Routed, set[RowLayout | None]] = defaultdict(set)

    def adapter_ids(self, layer: Routed, x: torch.Tensor) -> None:
        self.seen[layer].add(self._layout(x))

    def _layout(self, x: torch.Tensor) -> RowLayout | None:
        shape = x.shape[:-1]
        for axis in range(len(shape)):
            layout = RowLayout(len(shape), axis)
            if layout.fits(shape, self.rows, self.length):
                first, other, last = x.movedim(axis, 0).reshape(self.rows, -1).float()
                # Equal rows may round differently, and then choose other experts here and there.
                if 2 * first.dist(last) <= first.dist(other):
                    return layout
        return None


def find_row_layouts(model: Any, layers: Sequence[Adaptable]) -> None:
    """Gives a layout to each layer that gets text by rows."""
    if family_of(model.config.model_type).plain_rows:
        for layer in layers:
            layer.layout = RowLayout(dims=2, axis=0)
        return
    trial = _Trial()
    # Some models need more than tokens. A layer that was not reached refuses mixed batches.
    with (
        suppress(Exception),
        holding(running, trial),
        torch.no_grad(),
        torch.autocast(model.device.type, enabled=False),
    ):
        model(**_trial_inputs(model))
    for layer in layers:
        if len(trial.seen[layer]) == 1:
            [layer.layout] = trial.seen[layer]


def _trial_inputs(model: Any) -> dict[str, torch.Tensor]:
    config = model.config.get_text_config()
    tokens = torch.tensor(_TOKENS, device=model.device) % config.vocab_size
    inputs = {"input_ids": tokens}
    takes_states = "encoder_hidden_states" in inspect.signature(model.forward).parameters
    if takes_states and getattr(config, "add_cross_attention", True):
        width = getattr(config, "cross_attention_hidden_size", None) or config.hidden_size
        states = tokens[..., None] * torch.arange(width, device=model.device)
        inputs["encoder_hidden_states"] = states.sin().to(model.dtype)
    return inputs
