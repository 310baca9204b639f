"""DoRA divides each output by the norm of that row of W + scale * B @ A."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from linfuse._slices import SliceFactors
from linfuse.weight import Weight

_ELEMENTS_AT_ONCE = 1 << 22


def squared_row_norms(
    weight: Weight | torch.Tensor, widths: Sequence[int], slices: Sequence[SliceFactors | None]
) -> torch.Tensor:
    """One fp32 value for each row of `weight`, which is 0 in the slices that have no factors.

    It takes room for a quantised layer in fp32, and for a few rows at a time of anything else.
    """
    matrix = weight.dequantize(torch.float32) if isinstance(weight, Weight) else weight.detach()
    squares = torch.zeros(len(matrix), dtype=torch.float32, device=matrix.device)
    step = max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])
    parts = zip(
        matrix.split_with_sizes(widths), squares.split_with_sizes(widths), slices, strict=True
    )
    for rows, results, factors in parts:
        if factors is None:
            continue
        a, b = factors.a.to(squares), factors.b.to(squares)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            adapted = rows[some].to(torch.float32, copy=True)
            results[some] = adapted.addmm_(b[some], a, alpha=factors.scale).square_().sum(1)
    return squares
