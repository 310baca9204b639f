"""Refusing the inputs of a call that the model, or an adapter, would pass over in silence."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from linfuse._files.messages import abridged
from linfuse._hf.batches import is_tokens
from linfuse._hf.embedding import adaptable_embeddings, embedding_scale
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
_MASKS = {
    "inputs": "attention_mask",
    "input_ids": "attention_mask",
    "decoder_input_ids": "decoder_attention_mask",
}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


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


def refuse_unknown_tokens(
    config: Any, selection: Selection | None, inputs: Mapping[str, Any]
) -> None:
    """Where adapters add tokens, an embedding takes any, because padding may be one of those."""
    if selection is None or not selection.vocabularies:
        return
    sizes = [selection.vocabularies[slot].tokens for slot in selection.row_slots.tolist()]
    for name, mask_name in _MASKS.items():
        tokens = inputs.get(name)
        if None in sizes or not is_tokens(tokens):
            continue
        unknown = tokens >= tokens.new_tensor(sizes)[:, None]
        for placeholder in filter(None, (getattr(config, key, None) for key in _PLACEHOLDERS)):
            unknown &= tokens != placeholder
        if isinstance(mask := inputs.get(mask_name), torch.Tensor) and mask.dim() == 2:
            unknown &= mask[:, -tokens.shape[1] :].to(tokens.device) != 0
        for row, position in unknown.nonzero()[:1].tolist():
            raise ValueError(
                f"{name} has the token {int(tokens[row, position])} in row {row}, whose adapter "
                f"or base model has {sizes[row % len(sizes)]} tokens; if it is padding, mask it"
            )


def refuse_bypassed_encoders(model: Any, selection: Selection, inputs: Mapping[str, Any]) -> None:
    """Outside a call, the towers and the encoder know nothing of its adapter_names."""
    given = [
        name
        for name in ("mm_encoder_outputs", "encoder_outputs")
        if _holds_arrays(inputs.get(name))
    ]
    for name in given:
        layers = frozenset().union(*selection.layers_by_slot.values())
        if name == "encoder_outputs":
            encoder = model.get_encoder()
            path = next(path for path, module in model.named_modules() if module is encoder)
            layers = frozenset(x for x in layers if x.sources[0].startswith(f"{path}."))
        else:
            layers = frozenset(x for x in layers if x.layout is None)
        if bypassed := [source for layer in layers for source in layer.sources]:
            raise ValueError(
                f"{name} would bypass the adapter on {abridged(bypassed)}; pass the inputs "
                "themselves, or call set_adapter before encoding them"
            )


def refuse_unadapted_embeddings(
    model: Any, selection: Selection, inputs: Mapping[str, Any]
) -> None:
    """Outside a call, the embedding gives the base model's results."""
    if isinstance(embeddings := inputs.get("inputs_embeds"), torch.Tensor):
        layers = frozenset().union(*selection.layers_by_slot.values())
        changed = {layer.sources[0] for layer in layers if layer.layout is not None}
        for name in adaptable_embeddings(model):
            if name in changed:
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
