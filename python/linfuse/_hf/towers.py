"""Adapters in the towers that encode images, video and audio.

A tower's tensors hold patches, windows or frames, and nothing in them names a row. Its results do
have rows: they take the places of the prompts' placeholder tokens, in order. So the tower runs
once for each adapter, and each result is kept from the run of its own row's adapter.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from linfuse._hf.adapter_registry import AdapterRegistry
from linfuse._hf.routing import ForwardPass, Selection, Visits, holding, running

_MODALITIES = ("image", "video", "audio", "text")
_AUDIO_HALVES = ("audio_tower", "multi_modal_projector")
# What a tower returns for inspection only. It has no one value if adapters differ.
_INNER_STATES = ("last_hidden_state", "hidden_states", "attentions")


def route_towers(owner: Any, config: Any, registry: AdapterRegistry) -> None:
    """`owner` is a model or a part of one, and `config` is the whole model's."""
    for modality in _MODALITIES:
        name = f"get_{modality}_features"
        if hasattr(type(owner), name):
            token = getattr(config, f"{modality}_token_id", None)
            setattr(owner, name, _routed(owner, name, token, registry))


def route_clips(owner: Any, config: Any, registry: AdapterRegistry) -> None:
    """Qwen2-Audio has no method for its tower, and calls the two halves of it in `forward`."""
    halves = [module for name, module in owner.named_children() if name in _AUDIO_HALVES]
    if len(halves) == len(_AUDIO_HALVES) and not hasattr(type(owner), "get_audio_features"):
        for half in halves:
            half.forward = _routed(
                half, "forward", getattr(config, "audio_token_id", None), registry
            )


def _routed(
    owner: Any, name: str, token: int | None, registry: AdapterRegistry
) -> Callable[..., Any]:
    method = getattr(type(owner), name)
    # Weak, so that dropping the model frees its device memory at once.
    reference = weakref.ref(owner)

    # generate reads the signature to choose its arguments, so the original's must show through.
    @functools.wraps(method)
    def features(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            raise TypeError(f"adapter_names goes to forward or generate, not to {name}")
        encode = functools.partial(method, reference(), *args, **kwargs)
        call = registry.running_pass()
        if call is None:
            with registry.running_active():
                return encode()
        if call.selection is None:
            return encode()
        selection, input_ids = call.selection, call.input_ids
        if not selection.is_uniform and input_ids is not None and token is not None:
            places = input_ids.to(selection.row_slots.device) == token
            if places.any():
                return _encode_for_rows(name, encode, selection, places)
        with holding(running, ForwardPass(selection, call.rows, call.length, by_rows=False)):
            return encode()

    return features


def _encode_for_rows(
    name: str, encode: Callable[[], Any], selection: Selection, places: torch.Tensor
) -> Any:
    row_slots = selection.row_slots.repeat_interleave(len(places) // len(selection.row_slots))
    token_slots = row_slots[:, None].expand_as(places)
    waiting = set(token_slots[places].tolist())
    output = None
    while waiting:
        slot = min(waiting)
        alone = replace(selection.only(slot), visits=Visits())
        with holding(running, ForwardPass(alone, 1, 1, by_rows=False)):
            own = encode()
        selection.visits.routed |= (tower := alone.visits.routed)
        # Adapters that leave the tower as it is share a run.
        plain = {each for each in waiting if tower.isdisjoint(selection.layers_by_slot[each])}
        served = plain if slot in plain else {slot}
        waiting -= served
        chosen = torch.isin(token_slots, token_slots.new_tensor(list(served)))
        output = own if output is None else _merged(name, output, own, places, chosen)
    return output


def _merged(name: str, output: Any, own: Any, places: torch.Tensor, chosen: torch.Tensor) -> Any:
    """`output`, with the results of `own` for the placeholders that are `chosen`."""

    def matched(field: str, old: Any, new: Any) -> Any:
        if (result := _by_placeholder(old, new, places, chosen)) is None:
            raise RuntimeError(
                f"the {field} of {name} can't be matched with the prompts' {int(places.sum())} "
                "placeholder tokens, so their adapters are unknown; make one call for each adapter"
            )
        return result

    if isinstance(own, torch.Tensor):
        return matched("output", output, own)
    # Some towers add their results as an attribute, which is no item of the output.
    fields = {field: value for field, value in vars(own).items() if value is not None}
    key = "pooler_output" if "pooler_output" in fields else "last_hidden_state"
    merged = type(own)()
    for field, value in fields.items():
        if field == key or field not in _INNER_STATES:
            is_shared = field != key and _is_a_mask(value)
            merged[field] = value if is_shared else matched(field, getattr(output, field), value)
    return merged


def _by_placeholder(old: Any, new: Any, places: torch.Tensor, chosen: torch.Tensor) -> Any:
    """None unless they hold a vector for each placeholder, or are lists of such results."""
    is_split = isinstance(new, list | tuple)
    olds, news = (list(each) if is_split else [each] for each in (old, new))
    if all(isinstance(part, torch.Tensor) for part in news):
        counts = [part.shape[:-1].numel() for part in news]
        if (takes := _taken(news[0], counts, places, chosen, is_split)) is not None:
            parts = [
                torch.where(take.view(*part.shape[:-1], 1), part, other)
                for take, part, other in zip(
                    takes.split_with_sizes(counts), news, olds, strict=True
                )
            ]
            return type(new)(parts) if is_split else parts[0]
    if not is_split:
        return None
    # Some towers also feed their inner states to the first layers of the language model.
    levels = [_by_placeholder(*pair, places, chosen) for pair in zip(olds, news, strict=True)]
    return None if any(level is None for level in levels) else type(new)(levels)


def _taken(
    first: torch.Tensor,
    counts: list[int],
    places: torch.Tensor,
    chosen: torch.Tensor,
    is_split: bool,
) -> torch.Tensor | None:
    if sum(counts) == places.sum():
        return chosen[places]
    # Clips are padded to one length, and the model trims them. Each has one run of placeholders.
    starts = places & ~torch.nn.functional.pad(places, (1, 0))[:, :-1]
    if not is_split and first.dim() == 3 and len(first) == starts.sum():
        return chosen[starts].repeat_interleave(first.shape[1])
    return None


def _is_a_mask(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()
