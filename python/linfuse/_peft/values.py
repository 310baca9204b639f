"""Checking the values in an adapter's file."""

from __future__ import annotations

import torch

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_KINDS = {1: "vector", 2: "matrix"}


def is_finite(tensor: torch.Tensor) -> bool:
    """Takes no memory, which matters for a whole head."""
    return not tensor.numel() or all(bool(end.isfinite()) for end in torch.aminmax(tensor))


def checked_floats(key: str, tensor: torch.Tensor | None, axes: int) -> torch.Tensor:
    if tensor is None:
        raise ValueError(f"{key} is missing")
    if tensor.dim() != axes or tensor.dtype not in _DTYPES or tensor.numel() == 0:
        raise ValueError(
            f"{key} is {tensor.dtype} {list(tensor.shape)}, expected a floating-point "
            f"{_KINDS.get(axes, 'tensor')} of 16 bits or more"
        )
    if not is_finite(tensor):
        raise ValueError(f"{key} has non-finite values; did its training diverge?")
    return tensor


def checked_vector(key: str, tensor: torch.Tensor | None, length: int) -> torch.Tensor:
    if tensor is not None and tensor.shape == (length, 1):  # as DoRA's authors store a magnitude
        tensor = tensor[:, 0]
    vector = checked_floats(key, tensor, 1)
    if len(vector) != length:
        raise ValueError(
            f"{key} has {len(vector)} values, expected one for each of {length} outputs"
        )
    return vector
