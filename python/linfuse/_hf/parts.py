"""Calls of a model's parts, such as its backbone or its encoder, by a user or by `generate`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from linfuse._hf.adapter_registry import AdapterRegistry
from linfuse._hf.batches import batch_of, by_name
from linfuse._hf.ignored_inputs import known_inputs, refuse_unknown_inputs, refuse_unknown_tokens
from linfuse._hf.model_class import Forward, extend_class
from linfuse._hf.routing import ForwardPass
from linfuse._hf.separate_runs import run_encoder
from linfuse._hf.towers import route_clips, route_towers


class _Part(torch.nn.Module):
    _adapter_registry: AdapterRegistry
    _known_inputs: frozenset[str]
    # How the names of its modules start, if it is the encoder that a decoder attends to.
    _encoder_path: str | None


def route_parts(model: Any, registry: AdapterRegistry) -> None:
    encoder = model.get_encoder() if model.config.is_encoder_decoder else None
    named = {model.base_model, model.get_decoder(), encoder}
    for path, part in model.named_modules():
        if isinstance(part, PreTrainedModel) or part in named:
            route_towers(part, model.config, registry)
            if part is not model:
                part._adapter_registry = registry
                part._known_inputs = known_inputs(part)
                part._encoder_path = f"{path}." if part is encoder else None
                extend_class(part, _Part, _part_forward)
    route_clips(model.base_model, model.config, registry)


def _part_forward(original: Any) -> Forward:
    def forward(self: _Part, *args: Any, **kwargs: Any) -> Any:
        # It would swallow adapter_names with its other keywords, and serve the base.
        if kwargs.get("adapter_names") is not None:
            raise TypeError(
                f"adapter_names goes to the model from load_model, not to its {original.__name__}; "
                "for hidden states, pass output_hidden_states=True, or call set_adapter first"
            )
        run = functools.partial(original.forward, self, *args, **kwargs)
        registry = self._adapter_registry
        if (call := registry.running_pass()) is None:
            refuse_unknown_inputs(original.__name__, self._known_inputs, kwargs)
            with registry.running_active() as selection:
                inputs = by_name(original.forward, args, kwargs)
                refuse_unknown_tokens(getattr(self, "config", None), selection, inputs)
                return run()
        selection = call.selection
        if self._encoder_path is None or selection is None:
            return run()
        batch = batch_of(by_name(original.forward, args, kwargs))
        return run_encoder(
            run, ForwardPass(selection.for_rows(batch.rows), *batch), self._encoder_path
        )

    return forward
