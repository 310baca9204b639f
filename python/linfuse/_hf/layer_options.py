"""What load_model's caller chose for every layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from linfuse._checkpoint.stored_layers import PackScheme
from linfuse._pool import AdapterPool


@dataclass(frozen=True)
class LayerOptions:
    # For the layers that the checkpoint holds dense.
    scheme: PackScheme
    slots: int
    max_rank: int
    device: torch.device
    batch_invariant: bool = False

    def pool(
        self, k: int, widths: list[int], dtype: torch.dtype, experts: int | None = None
    ) -> AdapterPool:
        return AdapterPool(
            k,
            widths,
            slots=self.slots,
            max_rank=self.max_rank,
            dtype=dtype,
            device=self.device,
            experts=experts,
        )
