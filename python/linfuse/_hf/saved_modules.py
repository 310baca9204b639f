"""Heads and embeddings that adapters replace whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._hf.embedding import embedding_scale, input_of
from linfuse._hf.layers import Adaptable
from linfuse._hf.routing import Routed, RowLayout, running_ids
from linfuse._ops import linear
from linfuse._peft.folder import SavedModule

_NO_COPY = -1


@dataclass(frozen=True, eq=False)
class _Copy:
    weight: torch.Tensor
    bias: torch.Tensor | None
    sources: list[str]
    layout: RowLayout | None


class SavedCopies(ABC):
    """Up to one replacement of a module for each head slot.

    A copy is allocated when its slot is first used, and then only overwritten, so that its address
    stays valid in a captured graph.
    """

    def __init__(self, module: torch.nn.Module, layer: Adaptable) -> None:
        # Not the layer, which may be the module whose hook holds this object.
        self.sources, self._layout = layer.sources, layer.layout
        self._batch_invariant = getattr(module, "batch_invariant", False)
        self._copies: dict[int, _Copy] = {}
        # The head slot of each adapter slot. Rows without an adapter index the extra entry.
        with torch.inference_mode(False):
            self._head_slots = torch.full(
                (layer.pool.slots + 1,), _NO_COPY, dtype=torch.int32, device=layer.pool.device
            )
        module.register_forward_hook(self._replace_rows, with_kwargs=True)

    @property
    def nbytes(self) -> int:
        tensors = (each for copy in self._copies.values() for each in (copy.weight, copy.bias))
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def store(self, head_slot: int, saved: SavedModule) -> None:
        copy = self._copies.get(head_slot)
        if copy is None or (copy.bias is None and saved.bias is not None):
            weight = self._allocate(saved.weight) if copy is None else copy.weight
            bias = None if saved.bias is None else self._allocate(saved.bias)
            copy = _Copy(weight, bias, self.sources, self._layout)
            # A new dictionary, as other threads may be going through this one.
            self._copies = {**self._copies, head_slot: copy}
        copy.weight.copy_(saved.weight)
        if copy.bias is not None:
            copy.bias.copy_(torch.zeros_like(copy.bias) if saved.bias is None else saved.bias)

    def route(self, slot: int, head_slot: int | None) -> None:
        self._head_slots[slot] = _NO_COPY if head_slot is None else head_slot

    def copy_in(self, head_slot: int) -> Routed:
        """What a `Selection` lists to have that copy applied."""
        return self._copies[head_slot]

    @abstractmethod
    def _apply(self, copy: _Copy, x: torch.Tensor) -> torch.Tensor: ...

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        # An inference tensor could not be overwritten by a later call outside that mode.
        with torch.inference_mode(False):
            return torch.empty(like.shape, dtype=like.dtype, device=self._head_slots.device)

    def _replace_rows(
        self, _: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor
    ) -> torch.Tensor:
        for head_slot, copy in self._copies.items():
            if (ids := running_ids(copy, output)) is not None:
                chosen = (self._head_slots[ids] == head_slot).view(*output.shape[:-1], 1)
                output = torch.where(chosen, self._apply(copy, input_of(args, kwargs)), output)
        return output


class SavedHeads(SavedCopies):
    def _apply(self, copy: _Copy, x: torch.Tensor) -> torch.Tensor:
        return linear(x, copy.weight, copy.bias, batch_invariant=self._batch_invariant)


class SavedEmbeddings(SavedCopies):
    def __init__(self, module: torch.nn.Embedding, layer: Adaptable) -> None:
        super().__init__(module, layer)
        self._scale = embedding_scale(module)

    def _apply(self, copy: _Copy, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(x, copy.weight) * self._scale
