"""Host memory for a layer on its way to being packed."""

from __future__ import annotations

import mmap

import torch


def scratch_matrix(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix whose pages go back to the system as soon as it is dropped.

    malloc would put it between packed weights, which stay, and keep the hole that it leaves.
    """
    count = rows * columns
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(rows, columns)
