"""A key-value cache whose addresses never change."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, StaticLayer

_SHORTEST = 128
# These ignore num_key_value_heads and head_dim, which a config may have all the same.
_PLAIN_HEADS = ("gpt2", "gpt_neox")


@dataclass(frozen=True)
class CacheShape:
    layers: int
    rows: int
    heads: int
    length: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, model: Any, rows: int, tokens: int) -> CacheShape:
        """The length is a power of two, so that calls of similar lengths share a graph."""
        config = model.config
        heads = config.num_attention_heads
        stated = None if config.model_type in _PLAIN_HEADS else config
        return cls(
            config.num_hidden_layers,
            rows,
            getattr(stated, "num_key_value_heads", None) or heads,
            max(_SHORTEST, 1 << (tokens - 1).bit_length()),
            getattr(stated, "head_dim", None) or config.hidden_size // heads,
            model.dtype,
            model.device,
        )

    @property
    def nbytes(self) -> int:
        sizes = 2, self.layers, self.rows, self.heads, self.length, self.head_size
        return math.prod(sizes) * self.dtype.itemsize

    def allocate(self) -> Cache:
        # Sliding layers keep every token too, and their mask slides. Transformers' own count their
        # tokens on the host, which a graph would freeze.
        cache = Cache(layers=[_FixedLayer(self.length) for _ in range(self.layers)])
        # Left to the first prompt, that prompt would get other attention kernels than later ones.
        cache.early_initialization(self.rows, self.heads, self.head_size, self.dtype, self.device)
        return cache


class _FixedLayer(StaticLayer):
    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for states in self.keys, self.values:
            assert states is not None, "allocate initialises every layer"
            states.copy_(states.index_select(0, beam_idx.to(states.device)))
