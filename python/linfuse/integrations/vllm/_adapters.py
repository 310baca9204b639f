"""Brings an adapter from vLLM's cache in host memory into a pool."""

from collections.abc import Sequence

import torch

import linfuse

Factors = Sequence[torch.Tensor | None]

# A copy crosses PCIe twice as fast as `set` reads pinned memory, but is one more call.
_WORTH_A_COPY_BYTES = 256 << 10


def set_adapter(pool: linfuse.AdapterPool, slot: int, a: Factors, b: Factors) -> None:
    """vLLM has multiplied B by the scale already."""
    device, k = pool.device, pool.k
    pool.set(
        slot,
        [None if each is None else _fitted(each, each.shape[-2], k, device) for each in a],
        [
            None if each is None else _fitted(each, width, each.shape[-1], device)
            for each, width in zip(b, pool.widths, strict=True)
        ],
    )


def _fitted(factor: torch.Tensor, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    """vLLM pads some layers, and then takes a smaller factor as if zeros followed it."""
    height, width = factor.shape[-2:]
    if height < rows or width < columns:
        padding = (0, max(columns - width, 0), 0, max(rows - height, 0))
        factor = torch.nn.functional.pad(factor, padding)
    is_worth_a_copy = factor.nbytes >= _WORTH_A_COPY_BYTES and factor.is_contiguous()
    if device.type == "cuda" and factor.is_pinned() and not is_worth_a_copy:
        return factor
    return factor.to(device, non_blocking=True)
