"""An adapter as one record for each slice of a pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from linfuse._pool import AdapterPool, PreparedSlices


@dataclass(frozen=True)
class SliceFactors:
    """One slice's arguments of `AdapterPool.load`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    gain: torch.Tensor | None = None
    bias: torch.Tensor | None = None


def prepare_slices(
    pool: AdapterPool, slices: Sequence[SliceFactors | None], pinned: bool = False
) -> PreparedSlices:
    def each(field: str, absent: float | None = None) -> list[Any]:
        return [absent if factors is None else getattr(factors, field) for factors in slices]

    return pool._prepare(
        each("a"), each("b"), each("scale", 1.0), each("gain"), each("bias"), pinned
    )
