"""Loading a `state_dict` that has siblings apart, as those from before their family was fused."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

_BY_ROWS = (
    *("weight", "bias", "weight_codes", "weight_scales", "weight_zeros"),
    *("weight_global_scale", "weight_global_divisor"),
)
_IN_COMMON = ("weight_g_idx", "weight_activation_scale", "weight_format")


def accept_siblings_apart(parent: torch.nn.Module, fused: str, siblings: Sequence[str]) -> None:
    parent.register_load_state_dict_pre_hook(partial(_stack, fused, siblings))


def _stack(
    fused: str, siblings: Sequence[str], parent: Any, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    if any(key.startswith(f"{prefix}{fused}.") for key in state):
        return
    parts = {
        part: [state.get(f"{prefix}{name}.{part}") for name in siblings]
        for part in (*_BY_ROWS, *_IN_COMMON)
    }
    zeros, scales = parts["weight_zeros"], parts["weight_scales"]
    if any(each is not None for each in zeros):  # a layer whose zero points are all 0 stores none
        dtype = next(each.dtype for each in zeros if each is not None)
        parts["weight_zeros"] = [
            torch.zeros_like(scale, dtype=dtype) if own is None and scale is not None else own
            for own, scale in zip(zeros, scales, strict=True)
        ]
    stacked = {}
    for part, found in parts.items():
        tensors = [each for each in found if each is not None]
        if not tensors:
            continue
        if len(tensors) < len(siblings) or not _agree(part, tensors):
            raise RuntimeError(
                f"load_state_dict: {', '.join(siblings)} in {prefix.rstrip('.')} run as one layer, "
                f"{fused}, so the state must have a matching {part} for each of them"
            )
        stacked[part] = torch.cat(tensors) if part in _BY_ROWS else tensors[0]
    for part, tensor in stacked.items():
        state[f"{prefix}{fused}.{part}"] = tensor
        for name in siblings:
            state.pop(f"{prefix}{name}.{part}", None)


def _agree(part: str, tensors: list[torch.Tensor]) -> bool:
    first = tensors[0]
    if part in _BY_ROWS:
        return all(each.shape[1:] == first.shape[1:] for each in tensors)
    return all(torch.equal(each, first) for each in tensors)
