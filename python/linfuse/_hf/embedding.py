"""LoRA on the input embedding, which is a linear layer whose inputs are one-hot."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from linfuse._hf.families import is_scaled_embedding
from linfuse._hf.layers import Adaptable
from linfuse._hf.routing import running_ids
from linfuse._ops import add_embedding_lora
from linfuse._pool import AdapterPool
from linfuse._serving.dora import squared_row_norms
from linfuse._slices import SliceFactors


def adaptable_embeddings(model: Any) -> list[str]:
    """The input embedding, and then those that share its weight or the head's, as decoders do."""
    try:
        first = model.get_input_embeddings()
    except NotImplementedError:  # It takes no tokens.
        return []
    plain = {name: module for name, module in model.named_modules() if _only_looks_up(module)}
    if first not in plain.values():
        return []
    ends = {id(first.weight), id(getattr(model.get_output_embeddings(), "weight", None))}
    names = [name for name, module in plain.items() if id(module.weight) in ends]
    return sorted(names, key=lambda name: plain[name] is not first)


def _only_looks_up(module: Any) -> bool:
    """It may scale the rows too."""
    kind = type(module)
    scaled = is_scaled_embedding(kind.__name__) and hasattr(module, "embed_scale")
    return (kind is torch.nn.Embedding or scaled) and module.max_norm is None


def embedding_scale(embedding: torch.nn.Embedding) -> float:
    scale = getattr(embedding, "embed_scale", 1.0)
    # Gemma keeps it in a tensor, and rounds that to the weight's type.
    return float(scale.to(embedding.weight.dtype) if isinstance(scale, torch.Tensor) else scale)


def input_of(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    tokens: torch.Tensor = args[0] if args else next(iter(kwargs.values()))
    return tokens


class EmbeddingAdapters(Adaptable):
    """Adds to what an embedding returns, and leaves the module and its ties as they are.

    A lookup table of every slot's A would take slots * vocabulary * max_rank values whatever is
    loaded. A pool takes only what is.
    """

    def __init__(self, embedding: torch.nn.Embedding, name: str, like: AdapterPool) -> None:
        # Not its weight, which load_state_dict may replace. Weak, as its hook holds this object.
        self._embedding = weakref.proxy(embedding)
        self._scale = embedding_scale(embedding)
        self.sources = [name]
        self.pool = AdapterPool(
            embedding.num_embeddings,
            embedding.embedding_dim,
            slots=like.slots,
            max_rank=like.max_rank,
            dtype=embedding.weight.dtype,
            device=embedding.weight.device,
        )
        embedding.register_forward_hook(self._add_adapters, with_kwargs=True)

    def base_weight(self) -> torch.Tensor:
        weight: torch.Tensor = self._embedding.weight
        return weight

    def squared_norms(self, slices: Sequence[SliceFactors | None]) -> torch.Tensor:
        return squared_row_norms(self.base_weight().T, self.pool.widths, slices)

    def own_part(self, index: int, factors: SliceFactors) -> SliceFactors:
        return replace(factors, scale=factors.scale * self._scale)

    def _add_adapters(
        self, _: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor
    ) -> None:
        ids = running_ids(self, output)
        if ids is not None:
            add_embedding_lora(output, input_of(args, kwargs), self.pool, ids)
