"""A norm, a layer and a residual in one call. A module that was touched is called as it is."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from linfuse._hf.blocks.untouched import untouched_class
from linfuse._hf.families import OFFSET_RMS_NORMS, RMS_NORMS
from linfuse._hf.layers import RoutedLinear


def run_layer(
    layer: Any, x: torch.Tensor, norm: Any = None, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """layer(norm(x)) + residual"""
    if untouched_class(layer) != RoutedLinear.__name__:
        y: torch.Tensor = layer(run_norm(norm, x))
        return y if residual is None else residual + y
    routed: RoutedLinear = layer
    kind = None if norm is None else untouched_class(norm)
    if kind in RMS_NORMS:
        return routed.fused(x, residual, norm.weight, norm.variance_epsilon)
    if kind in OFFSET_RMS_NORMS:
        # Never kept, as a write through `.data` or between two replays would go unnoticed.
        return routed.fused(x, residual, norm.weight.float() + 1, norm.eps)
    return routed.fused(x if norm is None else norm(x), residual)


def run_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """For one that can't join a layer. None leaves `x` as it is."""
    if norm is None:
        return x
    if not is_plain_norm(norm) or (weight := norm.weight).dtype != x.dtype:
        y: torch.Tensor = norm(x)
        return y
    if type(norm).__name__ in RMS_NORMS:
        return functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon)
    # In 16 bits, 1 + weight would lose most of a small weight.
    unit = functional.rms_norm(x, weight.shape, None, norm.eps)
    return torch.addcmul(unit, unit, weight)


def is_plain_norm(norm: torch.nn.Module) -> bool:
    kind = untouched_class(norm)
    return kind in RMS_NORMS or kind in OFFSET_RMS_NORMS
