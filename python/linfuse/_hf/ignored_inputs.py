"""Refusing the inputs of a call that the model, or an adapter, would pass over in silence."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from linfuse._files.messages import abridged
from linfuse._hf.embedding import adaptable_embedding, embedding_scale
from linfuse._hf.routing import ForwardPass, Selection, holding, running
from linfuse._hf.transformers_private import SHARED_KEYWORDS

# Tokenizers, processors and trainers add these. A model that doesn't name one has no use for it.
_BOOKKEEPING = (
    "assistant_masks",
    "cache_position",
    "length",
    "mm_token_type_ids",
    "num_truncated_tokens",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "overflowing_tokens",
    "shift_labels",
    "special_tokens_mask",
    "token_type_ids",
)
_FINGERPRINT_VALUES = 8


def known_inputs(model: torch.nn.Module) -> frozenset[str]:
    """Its own keywords, and those of the modules that the rest travel through."""
    known = {*_BOOKKEEPING, *SHARED_KEYWORDS}
    for kind in {type(module) for module in model.modules()}:
        parameters = inspect.signature(kind.forward).parameters
        if kind is type(model) or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            known.update(parameters)
    return frozenset(known)


def refuse_unknown_inputs(kind: str, known: frozenset[str], kwargs: Mapping[str, Any]) -> None:
    for name in sorted(kwargs.keys() - known):
        value = kwargs[name]
        if "adapter" in name and value is not None:
            raise TypeError(f"forward has no argument {name}; did you mean adapter_names?")
        # A recurrent model may have no mask, and needs none for padding that comes last.
        is_harmless = name == "attention_mask" and value is not None and (value.diff() <= 0).all()
        if _holds_arrays(value) and not is_harmless:
            raise TypeError(
                f"forward: {name} is given, but {kind} takes no such input and would ignore it"
            )


def refuse_bypassed_adapters(model: Any, selection: Selection, inputs: Mapping[str, Any]) -> None:
    """Outside a call, the embedding and the towers compute the base model's results."""
    if _holds_arrays(inputs.get("mm_encoder_outputs")):
        layers = frozenset().union(*selection.layers_by_slot.values())
        if names := [name for each in layers if each.layout is None for name in each.sources]:
            raise ValueError(
                f"mm_encoder_outputs would bypass the adapter on {abridged(names)}; pass the "
                "images or videos themselves"
            )
    if isinstance(embeddings := inputs.get("inputs_embeds"), torch.Tensor):
        layers = frozenset().union(*selection.layers_by_slot.values())
        name = adaptable_embedding(model)
        if name and any(name in layer.sources for layer in layers):
            _refuse_base_embeddings(model.get_submodule(name), name, selection, embeddings)


def _refuse_base_embeddings(
    embedding: Any, name: str, selection: Selection, given: torch.Tensor
) -> None:
    """Other embeddings are the caller's own, and go in as they are."""
    table = embedding.weight[:, :_FINGERPRINT_VALUES] * embedding_scale(embedding)
    keys, order = _fingerprints(table).sort()
    tokens = order[torch.searchsorted(keys, _fingerprints(given)).clamp(max=len(keys) - 1)]
    results = []
    for adapters in None, selection:
        with holding(running, ForwardPass(adapters, *tokens.shape)):
            results.append(embedding(tokens))
    base, adapted = results
    if ((given == base).all(-1) & (adapted != base).any(-1)).any():
        raise ValueError(
            f"inputs_embeds holds the base model's embeddings of tokens, which would bypass the "
            f"adapter on {name}; pass input_ids"
        )


def _fingerprints(vectors: torch.Tensor) -> torch.Tensor:
    bits = vectors[..., :_FINGERPRINT_VALUES].detach().float().contiguous().view(torch.int32)
    return (bits * 13 ** torch.arange(bits.shape[-1], device=bits.device)).sum(-1)


def _holds_arrays(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")
