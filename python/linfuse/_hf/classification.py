"""A batch with sequence classifiers: the last token of each row goes through that row's head."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from linfuse._hf.routing import ForwardPass, running
from linfuse._ops import linear


def classify(
    forward: Callable[..., Any],
    arguments: Mapping[str, Any],
    forward_pass: ForwardPass,
    pad_token: int | None,
) -> SequenceClassifierOutputWithPast | tuple[Any, ...]:
    """Runs a causal model's `forward`. Rows whose head is narrower than others' end in -inf."""
    for name in "labels", "logits_to_keep":
        if (value := arguments.get(name)) is not None and not (type(value) is int and value == 0):
            raise ValueError(f"{name} is given, which a batch with a classifier does not take")
    selection, shape = forward_pass.selection, (forward_pass.rows, forward_pass.length)
    assert selection is not None, "a classifier is an adapter"
    forward_pass.last_positions = _last_positions(arguments, shape, pad_token, selection.row_slots)
    output = forward(**{**arguments, "return_dict": True})
    if forward_pass.last_states is None:
        raise RuntimeError("this model does not call its head, so it can't take a classifier")

    by_slot = {
        slot: output.logits[:, 0]
        if classifier is None
        else linear(
            forward_pass.last_states, classifier.weight, classifier.bias, batch_invariant=True
        )
        for slot, classifier in selection.classifiers.items()
    }
    width = max(each.shape[1] for each in by_slot.values())
    logits = output.logits.new_full((shape[0], width), -torch.inf)
    for slot, each in by_slot.items():
        columns = logits[:, : each.shape[1]]
        columns.copy_(torch.where((selection.row_slots == slot)[:, None], each, columns))
    # By what the output has, as versions of Transformers name the cache differently.
    kept = {field.name for field in fields(SequenceClassifierOutputWithPast)} - {"logits"}
    rest = {name: value for name, value in output.items() if name in kept}
    result = SequenceClassifierOutputWithPast(logits=logits, **rest)
    return result.to_tuple() if arguments.get("return_dict") is False else result


def keep_backbone_states(_: torch.nn.Module, args: Sequence[Any], output: Any) -> None:
    """The backbone's forward hook."""
    forward_pass = running.get()
    if forward_pass is not None and forward_pass.last_positions is not None:
        forward_pass.backbone_states = getattr(output, "last_hidden_state", None)


def keep_last_tokens(_: torch.nn.Module, args: Sequence[Any]) -> tuple[Any, ...] | None:
    """The head's forward pre-hook."""
    forward_pass = running.get()
    if forward_pass is None or forward_pass.last_positions is None:
        return None
    states, unscaled = args[0], forward_pass.backbone_states
    last = torch.arange(len(states), device=states.device), forward_pass.last_positions
    # MiniCPM3 scales the states on their way to its head, but not to a classifier.
    if unscaled is None or unscaled.shape != states.shape:
        unscaled = states
    forward_pass.last_states = unscaled[last].to(states.dtype)
    return states[last][:, None], *args[1:]


def _last_positions(
    arguments: Mapping[str, Any], shape: tuple[int, int], pad_token: int | None, like: torch.Tensor
) -> torch.Tensor:
    """Transformers takes the last token that is not the pad token. The mask is heeded too."""
    positions = torch.arange(shape[1], device=like.device).expand(shape)
    tokens, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if tokens is not None and pad_token is not None:
        positions = positions * (tokens != pad_token)
    if isinstance(mask, torch.Tensor) and mask.dim() == 2:
        positions = positions * (mask[:, -shape[1] :] != 0)
    return positions.amax(1)
