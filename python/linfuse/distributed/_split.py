"""Which rows or columns of a matrix belong to a rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Split:
    operation: str
    rank: int
    ranks: int
    head_size: int | None

    def __post_init__(self) -> None:
        size = self.head_size
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(
                f"{self.operation}: head_size is {size!r}, expected a positive integer"
            )

    def part(self, width: int, *, replicate: bool) -> range:
        """Parts differ by one at most. With `replicate`, several ranks may share a head."""
        size = self.head_size
        if size is None:
            if width < self.ranks:
                raise ValueError(
                    f"{self.operation}: a width is {width}, expected at least one for each of "
                    f"{self.ranks} ranks"
                )
            return range(width * self.rank // self.ranks, width * (self.rank + 1) // self.ranks)
        heads = width // size
        shared = replicate and heads > 0 and self.ranks % heads == 0
        if width % size or not (shared or (heads > 0 and heads % self.ranks == 0)):
            raise ValueError(
                f"{self.operation}: a width of {width} is {width / size:g} heads of {size}, "
                f"expected a multiple{' or a divisor' * replicate} of the {self.ranks} ranks"
            )
        first = heads * self.rank // self.ranks
        return range(first * size, (first + max(1, heads // self.ranks)) * size)

    def check_starts(self, width: int, step: int, format: str) -> None:
        """Of every rank's part, so that all refuse together."""
        for rank in range(self.ranks):
            if (start := replace(self, rank=rank).part(width, replicate=False).start) % step:
                raise ValueError(
                    f"{self.operation}: rank {rank}'s inputs start at {start}, expected a multiple "
                    f"of {step}, as {format}'s groups can't be cut"
                )

    def rows(self, widths: Sequence[int], gate: str | None) -> torch.Tensor:
        """A part of each slice, in order. A gate's row stays with its partner."""
        total = sum(widths)
        if gate is None:
            starts = zip(widths, accumulate([0, *widths]), strict=False)
            rows = [start + i for width, start in starts for i in self.part(width, replicate=True)]
        elif gate == "stacked":
            part = self.part(total // 2, replicate=False)
            rows = [start + i for start in (0, total // 2) for i in part]
        else:
            part = self.part(total // 2, replicate=False)
            rows = list(range(2 * part.start, 2 * part.stop))
        return torch.tensor(rows, device="cpu")


def rows_by_slice(rows: torch.Tensor, widths: Sequence[int]) -> list[torch.Tensor]:
    """Those of `rows` that lie in each slice, counted from its start."""
    starts = zip(widths, accumulate([0, *widths]), strict=False)
    return [rows[(rows >= start) & (rows < start + width)] - start for width, start in starts]
