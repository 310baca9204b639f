"""Tokens that an adapter adds, removes or trains one by one, in the embedding and in the head."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from linfuse._hf.embedding import embedding_scale, input_of
from linfuse._hf.layers import Adaptable
from linfuse._hf.routing import Place, running, running_ids
from linfuse._ops import linear


def route_embedding_rows(embedding: torch.nn.Embedding, layer: Adaptable) -> Place:
    """Its hooks go outside those of the module's other adapters, which know the base's tokens."""
    place = Place(layer.sources, layer.layout)
    last, scale = embedding.num_embeddings - 1, embedding_scale(embedding)

    def hide_added_tokens(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = running.get()
        if call is None or call.selection is None or place not in call.selection.adapted_layers:
            return None
        tokens = call.tokens[place] = input_of(args, kwargs)
        # Only then has the call checked its tokens, which is otherwise left to the lookup.
        known = tokens.clamp(max=last) if call.selection.vocabularies else tokens
        if args:
            return (known, *args[1:]), kwargs
        return args, {**kwargs, next(iter(kwargs)): known}

    def look_up(_: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        ids, call = running_ids(place, output), running.get()
        if ids is None or call is None or call.selection is None:
            return output
        tokens = call.tokens.pop(place).long().contiguous()
        for slot, own in call.selection.own_tensors(place).items():
            if len(indices := own["indices"]):
                found = torch.searchsorted(indices, tokens).clamp_(max=len(indices) - 1)
                chosen = (indices[found] == tokens) & (ids.view_as(tokens) == slot)
                output = torch.where(chosen[..., None], own["weight"][found] * scale, output)
        return output

    embedding.register_forward_pre_hook(hide_added_tokens, with_kwargs=True)
    embedding.register_forward_hook(look_up)
    return place


def route_head_rows(head: Any) -> Place:
    place = Place(head.sources, head.layout)

    def score(_: Any, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        ids, call = running_ids(place, output), running.get()
        if ids is None or call is None or call.selection is None:
            return output
        selection, slots = call.selection, ids.view(*output.shape[:-1], 1)
        if width := selection.logit_width:
            output = pad(output, (0, width - output.shape[-1]), value=-torch.inf)
        for slot, own in selection.own_tensors(place).items():
            if len(indices := own["indices"]):
                logits = linear(
                    input_of(args, kwargs),
                    own["weight"],
                    own.get("bias"),
                    batch_invariant=head.batch_invariant,
                )
                others = output.index_select(-1, indices)
                output.index_copy_(-1, indices, torch.where(slots == slot, logits, others))
        selection.close_vocabularies(output, slots)
        return output

    head.register_forward_hook(score, with_kwargs=True)
    return place
