"""Telling the copies of the base's tensors, which PEFT saves too, from trained ones."""

from __future__ import annotations

import torch

_ROWS_AT_ONCE = 4096


def is_untrained(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether putting it in the base's place would change nothing."""
    if base.is_meta or base.shape != tensor.shape:
        return False
    return torch.equal(tensor.to(base.dtype), base.cpu())


def is_a_copy(tensor: torch.Tensor, base: torch.Tensor | None) -> bool:
    """Of a tensor that was not meant to be trained. A base on the meta device can't say no."""
    if base is None or base.shape != tensor.shape:
        return False
    return base.is_meta or not len(differing_rows(*map(torch.atleast_2d, (tensor, base))))


def differing_rows(table: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Of two tensors of one shape."""
    parts = zip(table.split(_ROWS_AT_ONCE), base.split(_ROWS_AT_ONCE), strict=True)
    return torch.cat(
        [_differ(own.flatten(1), rows.cpu().flatten(1)) for own, rows in parts]
    ).nonzero()[:, 0]


def _differ(own: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    # The trainer and load_model may have rounded one checkpoint to different types, and either
    # may have read an export of it in a third.
    differ = torch.ones(len(own), dtype=torch.bool, device="cpu")
    for original, rounded in (own, base), (base, own):
        for export in rounded.dtype, torch.float16, torch.bfloat16:
            if differ.any():
                differ &= (original.to(export).to(rounded.dtype) != rounded).any(1)
    return differ
